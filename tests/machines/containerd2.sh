#!/bin/sh
# Usage: containerd2.sh DIR MACHINE
# Copies what machine.sh has made in MACHINE, with containerd 2 from Debian's unstable release in the place of 1.6.
set -eu
cp -a "$2/." "$1"
"$(dirname "$0")/unpack.sh" sid containerd "$1/unpacked"
cp "$1"/unpacked/usr/bin/* "$1/root/usr/bin/"
rm -r "$1/unpacked"
chroot "$1/root" containerd --version | grep -E ' v?2\.'
