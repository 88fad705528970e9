#!/bin/sh
# Usage: guest.sh DIR DEBIAN
# Makes a disk, a kernel and an initramfs in DIR from the Debian root, for a virtual machine that can boot with SELinux
# or with AppArmor.
set -eu
here=$(dirname "$(readlink -f "$0")")
root=$1/root
cp -a "$2" "$root"

cp -r "$here/files/." "$root"
rm -r "$root/etc/systemd/system/containerd.service.d"
sed -i 's/^disable_apparmor = true$/enable_selinux = true/' "$root/etc/containerd/config.toml"
cp "$(command -v kubelet)" "$(command -v kubectl)" "$root/usr/bin/"
mkdir -p "$root/etc/kubernetes/manifests" "$root/var/lib/kubelet/pki"
echo node > "$root/etc/hostname"
printf '127.0.0.1 localhost\n::1 localhost\n127.0.1.1 node\n' > "$root/etc/hosts"
printf '[Match]\nType=ether\n[Network]\nAddress=192.0.2.21/24\nGateway=192.0.2.1\n' \
    > "$root/etc/systemd/network/lab.network"
systemctl --quiet --root "$root" enable systemd-networkd
systemctl --quiet --root "$root" mask serial-getty@ttyS0 systemd-networkd-wait-online apt-daily.timer \
    apt-daily-upgrade.timer selinux-autorelabel-mark

policy=/etc/selinux/default
cp "$here/containers.cil" "$root/tmp/"
chroot "$root" semodule --noreload --install /tmp/containers.cil
printf 'process = "system_u:system_r:container_t:s0"\nfile = "system_u:object_r:var_lib_t:s0"\n' \
    > "$root$policy/contexts/lxc_contexts"
rm -f "$root/.autorelabel"
unshare --mount --mount-proc="$root/proc" chroot "$root" setfiles -F -m -e /proc $policy/contexts/files/file_contexts /

cp "$root"/boot/vmlinuz-* "$1/kernel"
cp "$root"/boot/initrd.img-* "$1/initramfs"
mke2fs -q -t ext4 -d "$root" "$1/disk" 3G
rm -r "$root"
