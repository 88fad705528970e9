#!/bin/sh
# Usage: boot.sh ROOT DISK CGROUP
# Becomes a machine's systemd. It starts as the first process of new PID, mount, UTS and IPC namespaces, in the machine's
# network namespace. Of the kernel's settings, the machine can change only those of that network.
set -eu
root=$1 disk=$2 cgroup=$3 name=${3##*/}
lab=${cgroup%/*}

if [ "${JOINED:-}" != yes ]; then
    # shellcheck disable=SC2013 # These are words on one line.
    for controller in $(cat "$lab/cgroup.controllers"); do
        echo "+$controller" > "$lab/cgroup.subtree_control"
    done
    mkdir "$cgroup"
    echo 0 > "$cgroup/cgroup.procs"
    awk '$3 == "cgroup" { print $2 }' /proc/mounts | while read -r hierarchy; do
        for dir in "$hierarchy/${lab##*/}" "$hierarchy/${lab##*/}/$name"; do
            mkdir -p "$dir"
            for file in cpuset.cpus cpuset.mems; do
                [ ! -e "$dir/$file" ] || cat "$hierarchy/$file" > "$dir/$file"
            done
        done
        echo $$ > "$dir/cgroup.procs"
    done
    JOINED=yes exec unshare --cgroup "$0" "$@"
fi

hostname "$name"
new=$disk/root
if [ ! -d "$new" ]; then
    mkdir -p "$new" "$disk/upper/etc" "$disk/work"
    # containerd cannot keep its own overlays on an overlay.
    cp -a "$root/var" "$disk/var"
    echo "$name" > "$disk/upper/etc/hostname"
    printf '127.0.0.1 localhost\n::1 localhost\n127.0.1.1 %s\n' "$name" > "$disk/upper/etc/hosts"
    tr -d - < /proc/sys/kernel/random/uuid > "$disk/upper/etc/machine-id"
fi
mount -t overlay -o "lowerdir=$root,upperdir=$disk/upper,workdir=$disk/work" overlay "$new"
cd "$new"
mount --bind "$disk/var" var
mount -t tmpfs -o mode=755 none run

mount -t tmpfs -o mode=755 none dev
for device in null zero full random urandom tty; do
    cp -a "/dev/$device" dev/
done
cp -a /dev/null dev/console
cp -a /dev/null dev/kmsg
mkdir dev/pts dev/shm dev/net
cp -a /dev/net/tun dev/net/
mount -t devpts -o newinstance,ptmxmode=666 none dev/pts
ln -s pts/ptmx dev/ptmx

mount -t proc none proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
# kubelet and kubespray would write these. They find plain files that already hold what they want.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000 fs/inotify/max_user_instances=8192; do
    file=$(mktemp -p run)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "proc/sys/${setting%=*}"
done

# In its own cgroup namespace, each hierarchy's root is the machine's cgroup.
hierarchies=$(awk '$3 ~ /^cgroup2?$/ && $2 ~ /^.sys.fs.cgroup/ { print $3, $2, $4 }' /proc/mounts)
mount -t sysfs -o ro none sys
mount -t bpf -o mode=700 none sys/fs/bpf
[ -e /sys/fs/cgroup/cgroup.procs ] || mount -t tmpfs -o mode=755 none sys/fs/cgroup
echo "$hierarchies" | while read -r type path options; do
    mkdir -p ".$path"
    mount -t "$type" -o "$options" none ".$path"
done

pivot_root . mnt
cd /
umount --lazy /mnt
mount --make-rshared /
exec env -i container=other /usr/bin/setpriv --bounding-set="$DENIED_CAPABILITIES" /lib/systemd/systemd
