# The same image as `cargo xtask image` makes: two static programs and nothing else.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN target="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS=-Ctarget-feature=+crt-static cargo build --locked --release --package lb-userspace --target "$target" \
    && install -D -t /image/bin "target/$target/release/apiserver-lb" "target/$target/release/lbctl"

FROM scratch
COPY --from=build /image /
ENV PATH=/bin
ENTRYPOINT ["/bin/apiserver-lb"]
CMD ["run"]
