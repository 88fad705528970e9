# The same image as `cargo xtask image` makes: one static program under two names, and nothing else.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN target="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --release --bin apiserver-lb --target "$target" \
    && install -D -t /image/bin "target/$target/release/apiserver-lb" \
    && ln /image/bin/apiserver-lb /image/bin/lbctl

FROM scratch
COPY --from=build /image /
ENV PATH=/bin
ENTRYPOINT ["/bin/apiserver-lb"]
CMD ["run"]
