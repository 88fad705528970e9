#!/bin/sh
# Usage: survey.sh BIN_DIR CONFIG_DIR MANIFEST_DIR ASIDE_DIR UNIT
# Prints, as YAML, what the role must know about a node. It changes nothing.
set -u
bin=$1 config=$2 manifests=$3 aside=$4 unit=$5
PATH=$PATH:/usr/sbin:/sbin

text() {
    echo "$1: |2"
    sed 's/^/  /'
    echo
}
list() { echo "$1: [$(sort -u | paste -sd, -)]"; }
flag() {
    name=$1
    shift
    if "$@" > /dev/null 2>&1; then echo "$name: true"; else echo "$name: false"; fi
}
contents() { [ ! -e "$1" ] || cat "$1"; }
manifests_in() {
    for name in nginx-proxy.yml haproxy.yml kube-vip.yml; do
        [ ! -e "$1/$name" ] || echo "$name"
    done
}
# Usage: kube_vip DIR NAME. It prints a variable of the kube-vip manifest in DIR.
kube_vip() { contents "$1/kube-vip.yml" | tr -d '" ' | sed -n "/^-name:$2\$/{n;s/^value://p;}"; }
kube_vip_addresses() {
    [ "$(kube_vip "$1" cp_enable)" = true ] || return 0
    kube_vip "$1" address | tr , '\n' | sed "s/.*:.*/[&]/; s/.*/'&:$(kube_vip "$1" port)'/"
}

contents "$manifests/apiserver-lb.yml" | text static-pod
contents "$unit" | text systemd
[ ! -e "$unit" ] || echo "unit_age: $(($(date +%s) - $(stat -c %Y "$unit")))"
flag has_systemd test -d /run/systemd/system
manifests_in "$manifests" | list manifests
manifests_in "$aside" | list aside

# A first installation that failed has linked no program.
for lbctl in "$bin/lbctl" "$bin"/apiserver-lb.d/*/lbctl "$bin/lbctl"; do
    [ ! -x "$lbctl" ] || break
done
echo "lbctl: '$lbctl'"
flag has_lbctl test -x "$lbctl"
"$lbctl" status -o json 2> /dev/null | text status

contents "$config/kubelet.conf" | grep -o 'https://[^" ]*' | text kubelet_server
listeners=$(ss -Hltnp) || exit
echo "$listeners" | flag kubelet_runs grep '"kubelet"'
# kubespray's proxies listen on loopback alone, so what listens on every address is someone else's.
echo "$listeners" | awk '$4 ~ /^(\*|0\.0\.0\.0|\[::\]):/ && !/"kube-apiserver"/ { sub(/.*:/, "", $4); print $4 }' |
    list taken_ports

kube_vip_addresses "$manifests" | list kube_vip_serves
kube_vip_addresses "$aside" | list kube_vip_served
flag kube_vip_has_services test "$(kube_vip "$manifests" svc_enable)" = true
