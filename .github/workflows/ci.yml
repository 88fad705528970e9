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
      - run: docker build --tag from-dockerfile . && docker run --rm from-dockerfile --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/dist/

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [check, package]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum apiserver-lb-* > SHA256SUMS && gh release create "$GITHUB_REF_NAME" --generate-notes ./*
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
