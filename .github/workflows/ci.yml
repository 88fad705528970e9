name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The lab takes its programs and kernels from Debian 12.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --cgroupns=host
    steps:
      - uses: actions/checkout@v4
        with:
          # The tests build the last release from the history.
          fetch-depth: 0
      - run: rustup component add clippy rustfmt && git config --global --add safe.directory "$PWD"
      - run: .ci/run

  # These would take .ci/run past its 45 minutes. It has the other e2e, adopt.
  e2e:
    strategy:
      fail-fast: false
      matrix:
        task:
          - e2e adopt-containerd2
          - e2e kubeadm
          - e2e upgrade
          - e2e bgp
          - e2e bgp-local
          - e2e selinux
          - vm 5.10
          - vm 6.1
          - vm 6.12
          - vm arm64
          - "test kubespray::"
          - test playbooks::without_ebpf
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --cgroupns=host
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory "$PWD"
      - run: cargo xtask ${{ matrix.task }} --release

  package:
    strategy:
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup override set 1.95
      - run: cargo xtask image
      - run: cargo install --locked cargo-cyclonedx --version 0.5.10 && cargo xtask sbom
      - run: docker build --tag from-dockerfile . && docker run --rm from-dockerfile --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/dist/

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [check, e2e, package]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      REGISTRY: ghcr.io
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
          path: dist
      - run: |
          buildah login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<< "$GH_TOKEN"
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<< "$GH_TOKEN"
      - run: .ci/release dist "$REGISTRY/${GITHUB_REPOSITORY,,}" "${GITHUB_REF_NAME#v}"
      - run: gh release create "$GITHUB_REF_NAME" --notes-file dist/NOTES.md --generate-notes dist/apiserver-lb-* dist/SHA256SUMS
