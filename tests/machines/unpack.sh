#!/bin/sh
# Usage: unpack.sh RELEASE PACKAGE DIR
# Unpacks one package of another of Debian's releases into DIR, and leaves this machine's apt as it is.
set -eu
mkdir -p "$3/apt/lists/partial"
cd "$3/apt"
mirror=$(apt-get indextargets --format "\$(REPO_URI)" 'Origin: Debian' 'Codename: bookworm' | head -n 1)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" > sources.list
other() {
    apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o Acquire::Languages=none \
        -o "Dir::State::Lists=$PWD/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$PWD" \
        -o APT::Sandbox::User=root "$@"
}
other update
other download "$2"
dpkg-deb --extract ./*.deb ..
cd ..
rm -r apt
