#!/bin/sh
# Usage: bridge.sh up PROGRAM BACKENDS VIP... | bridge.sh down
# Serves loopback VIPs while their port passes from one listener to the next. A second agent listens on another port,
# and a rule leads each VIP there. The rules end with that agent's unit, which ends by itself if Ansible is cut off.
set -eu
unit=apiserver-lb-bridge port=6481
PATH=$PATH:/usr/sbin:/sbin

if [ "$1" = down ]; then
    ! systemctl --quiet is-active $unit || systemctl stop $unit
    exit
fi
! systemctl --quiet is-active $unit || exit 0
program=$2 backends=$3 vips=$4
shift 3
count=$#
for vip; do
    case $vip in
        \[*) tables=$(command -v ip6tables) address=::1 ;;
        *) tables=$(command -v iptables) address=${vip%:*} ;;
    esac
    vips="$vips,${vip%:*}:$port"
    rule="OUTPUT -t nat -p tcp -d $address --dport ${vip##*:} -j REDIRECT --to-ports $port"
    set -- "$@" "--property=ExecStartPost=$tables -w -I $rule" "--property=ExecStop=-$tables -w -D $rule" \
        "--property=ExecStopPost=-$tables -w -D $rule"
done
shift $count
vips=$(echo "${vips#*,}" | tr , '\n' | sort -u | paste -sd, -)
# At the end, connections under way get a moment to finish.
systemd-run --quiet --collect --unit=$unit --service-type=notify --property=RuntimeMaxSec=20min \
    --property=RuntimeDirectory=$unit "$@" --property='ExecStop=/bin/sleep 1' \
    "$program" run --dataplane=proxy --discovery=off --calico-configmap=never "--vip=$vips" "--backend=$backends" \
    --health-addr=127.0.0.1:$((port + 1)) --state-dir=/run/$unit --pin-dir=/run/$unit/pins
