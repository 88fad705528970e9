#!/bin/sh
# Usage: kernel.sh DIR RELEASE ARCHITECTURE
# Puts the cloud kernel of one of Debian's releases in DIR/vmlinuz, and an initramfs in DIR/initramfs. That holds the
# kernel's network modules and the lab's tools, which are Debian 12's on every kernel.
set -eu
cd "$1"
architecture=$3
source_of() {
    apt-get indextargets --format "\$(REPO_URI)" 'Origin: Debian' "Codename: $1" | head -n 1
}
mirror=$(source_of bookworm)
security=$(source_of bookworm-security)
: "${mirror:?apt knows no source of Debian 12; run apt-get update}" "${security:?apt knows no security updates}"

# Usage: extract DIR RELEASE PACKAGES. It runs nothing that it unpacks, so any architecture will do.
extract() {
    unshare --mount mmdebstrap --quiet --mode=root --variant=extract --skip=check/qemu --aptopt="APT::Default-Release $2" \
        --architectures="$architecture" --include="$3" "$2" "$1" "$mirror" "deb $security $2-security main"
}
image=linux-image-cloud-$architecture
# This is Debian 11's last update. Its earlier kernels leak a route in bpf_redirect_neigh, and then cannot delete a lab.
[ "$2" != bullseye ] || image=linux-image-5.10.0-46-cloud-$architecture
extract kernel "$2" "$image"
tools="busybox-static dash iproute2 nftables iptables ipset bpftool ethtool util-linux procps wireguard-tools netbase"
extract root bookworm "$tools etcd-server containernetworking-plugins"
rm -rf root/usr/share root/var/cache root/dev
mkdir -p root/dev root/proc root/sys root/run root/tmp root/busybox
for name in $(busybox --list); do
    ln -s /bin/busybox "root/busybox/$name"
done
# The kernel loads its modules through this name.
ln -s /bin/busybox root/sbin/modprobe
for name in iptables iptables-save iptables-restore ip6tables ip6tables-save ip6tables-restore; do
    ln -s xtables-nft-multi "root/usr/sbin/$name"
done

mv kernel/boot/vmlinuz-* vmlinuz
modules=$(dirname "$(find kernel -name modules.builtin)")
version=${modules##*/}
mkdir -p "root/lib/modules/$version"
wanted='/(lib|crypto|net/(sched|bridge|llc|802|8021q|netfilter|ipv[46]|tls|bonding|vxlan|wireguard))/'
wanted="$wanted|/(veth|vrf|tun|dummy|vxlan)[.]|crc32c|builtin$"
(cd "$modules" && find . -name '*.ko*' -o -name modules.builtin) | grep -E "$wanted" | while read -r module; do
    cp "$modules/$module" "root/lib/modules/$version/"
done
find root/lib/modules -name '*.xz' -exec busybox unxz {} +
busybox depmod -b root "$version"
(cd root && find . | busybox cpio -o -H newc 2> /dev/null) > initramfs
rm -r --one-file-system kernel root
