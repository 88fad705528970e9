#!/bin/sh
# The lab has no crictl. This does, through ctr, what kubespray asks of it: it lists and stops pods and containers.
set -eu
export CONTAINERD_NAMESPACE=k8s.io
[ "$1" != -t ] || shift 2
command=$1
shift
case $command in
    ps) ctr tasks list --quiet ;;
    pods)
        name=${2:-*}
        ctr containers list --quiet "labels.\"io.kubernetes.pod.name\"~=^${name%\*}"
        ;;
    stop | stopp)
        [ "$1" != -t ] || shift 2
        for id; do ctr tasks kill --signal KILL "$id" 2> /dev/null || true; done
        ;;
    rmp) ;;
    *)
        echo "the lab's crictl has no command $command" >&2
        exit 2
        ;;
esac
