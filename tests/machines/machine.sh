#!/bin/sh
# Usage: machine.sh DIR DEBIAN
# Makes DIR/root from the Debian root, as a kubeadm user's node is before `kubeadm init`. There is no registry, so it
# also makes the layer of each image that kubeadm needs, in DIR/layers.
set -eu
here=$(dirname "$(readlink -f "$0")")
root=$1/root
cp -a "$2" "$root"
cd "$1"

cp -r "$here/files/." "$root"
for program in kubeadm kubelet kubectl helm; do
    cp "$(command -v $program)" "$root/usr/bin/"
done
mkdir -p "$root/etc/kubernetes/manifests"
systemctl --quiet --root "$root" enable kubelet
systemctl --quiet --root "$root" disable ssh
# These would change, or try to change, the kernel that all machines share.
systemctl --quiet --root "$root" mask systemd-sysctl systemd-modules-load systemd-binfmt systemd-random-seed \
    systemd-pstore systemd-remount-fs systemd-journald-audit.socket console-getty getty-static \
    proc-sys-fs-binfmt_misc.automount dev-hugepages.mount sys-fs-fuse-connections.mount sys-kernel-config.mount \
    sys-kernel-debug.mount sys-kernel-tracing.mount apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer \
    e2scrub_reap fstrim.timer

# kubeadm probes paths that etcd has only from 3.5, which is Debian 13's.
"$here/unpack.sh" trixie etcd-server unpacked

# Usage: layer NAME [FILE...]. It holds the program NAME in /bin, the root's FILEs, and the libraries of both.
layer() {
    name=$1
    shift
    mkdir -p "staged/bin" "staged/tmp" "staged/run" layers
    cp -L "$(PATH=$PWD/unpacked/usr/bin:$PWD:$PATH command -v "$name")" staged/bin/
    # ldd does not list the loader for a program that needs no library, but the kernel still asks for it.
    libraries=$(chroot "$root" ldd /bin/true "$@" 2> /dev/null | grep -o '/[^ :]*\.so[^ :]*' | sort -u)
    for file in $libraries "$@"; do
        mkdir -p "staged${file%/*}"
        chroot "$root" cat "$file" > "staged$file"
        chmod 755 "staged$file"
    done
    # kubeadm's DaemonSet names kube-proxy by this path, and kube-proxy looks for iptables on the PATH.
    mkdir -p staged/usr/local
    ln -s /bin staged/usr/local/bin
    [ ! -d staged/sbin ] || mv staged/sbin/* staged/bin/
    tar --create --file "layers/$name.tar" --directory staged .
    rm -r staged
}

for name in etcd kube-apiserver kube-controller-manager kube-scheduler; do
    layer $name
done
# shellcheck disable=SC2046 # No path has a space.
layer kube-proxy $(chroot "$root" sh -c 'echo /sbin/ip*tables /sbin/ip*tables-save /sbin/ip*tables-restore \
    /usr/lib/*/xtables/*.so')
# `kubeadm upgrade` runs it with -v, and waits for that to end.
# shellcheck disable=SC2016
printf '#!/bin/busybox sh\n[ $# = 0 ] || exit 0\ntrap exit TERM\n/bin/busybox sleep infinity &\nwait\n' > pause
chmod +x pause
layer pause /bin/busybox

# kubespray's configuration expects the stream module to be built in, and an image that has the users and directories.
cp "$(PATH=$PATH:/usr/sbin command -v nginx)" /usr/lib/nginx/modules/ngx_stream_module.so "$root/opt/"
mkdir -p staged/var/lib/nginx staged/var/log/nginx
cat > nginx <<'END'
#!/bin/busybox sh
exec /opt/nginx -e stderr -g 'load_module /opt/ngx_stream_module.so; daemon off;'
END
chmod +x nginx
layer nginx /bin/busybox /opt/nginx /opt/ngx_stream_module.so /etc/passwd /etc/group
rm -r unpacked pause nginx "$root/opt/nginx" "$root/opt/ngx_stream_module.so"
