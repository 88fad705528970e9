#!/bin/sh
# Usage: debian.sh ROOT [PACKAGE...]
# Installs Debian 12 in ROOT, with systemd and containerd, from this machine's own sources.
set -eu
root=$1
shift
packages="systemd systemd-sysv dbus containerd runc containernetworking-plugins iptables iproute2 ethtool procps kmod"
packages="$packages bpftool nftables busybox-static curl sudo $*"
# These are for Ansible and kubespray.
packages="$packages python3 openssh-server openssl conntrack iputils-ping e2fsprogs"
mirror=$(apt-get indextargets --format "\$(REPO_URI)" 'Origin: Debian' 'Codename: bookworm' | head -n 1)
: "${mirror:?apt knows no source of Debian 12; run apt-get update}"

# Its own mount namespace keeps what mmdebstrap mounts in the root from outliving a failure.
unshare --mount mmdebstrap --quiet --mode=root --variant=apt --include="$packages" --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$root" "$mirror"
: > "$root/etc/resolv.conf"
