# Postgres, a server and two workers that host the demo's `payout`.
#   export POSTGRES_PASSWORD=$(openssl rand -hex 16)
#   docker compose up -d
#   docker compose run --rm server token create "$USER" --role admin
name: waypost

x-waypost: &waypost
  build: { context: ../.., dockerfile: ops/deploy/Dockerfile }
  environment:
    WAYPOST_DB: postgres://waypost:${POSTGRES_PASSWORD:?}@postgres/waypost
  depends_on:
    postgres: { condition: service_healthy }
  read_only: true
  restart: unless-stopped
  # Longer than the drain's 25 seconds.
  stop_grace_period: 35s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: waypost
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the image's first, temporary server listens only on a socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "waypost"]
      interval: 2s
      retries: 30
    restart: unless-stopped
  server:
    <<: *waypost
    command: ["serve"]
    ports: ["127.0.0.1:7878:7878"]
  worker:
    <<: *waypost
    command: ["demo", "worker"]
    deploy: { replicas: 2 }

volumes:
  data: {}
