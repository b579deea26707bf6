# Build from the repository's root: docker build -f ops/deploy/Dockerfile -t waypost .
# For your own workflows, build your own program in the same way.
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --features full --bin waypost

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/waypost /usr/local/bin/
USER 65532:65532
ENV WAYPOST_LISTEN=0.0.0.0:7878
EXPOSE 7878
# With no shell in between, SIGTERM reaches the process and it drains.
ENTRYPOINT ["waypost"]
CMD ["serve"]
