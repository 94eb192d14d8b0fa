# An edge box that forwards to a hub: `docker compose up -d`. See docs/docker.md.

x-broker: &broker
  image: keelmq
  pull_policy: never
  restart: unless-stopped
  depends_on:
    secrets: { condition: service_completed_successfully }

services:
  # Makes the password of the user `site7`, the first time only.
  secrets:
    image: keelmq
    build: { context: ../.., dockerfile: docker/Dockerfile }
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["secrets:/etc/keelmq/secrets"]
    working_dir: /etc/keelmq/secrets
    entrypoint: [sh, -euc]
    command:
      - |
        test -e passwd && exit
        umask 077
        od -An -N16 -tx1 /dev/urandom | tr -d ' ' >password
        keelmq passwd passwd site7 <password

  hub:
    <<: *broker
    volumes:
      - hub:/var/lib/keelmq
      - secrets:/etc/keelmq/secrets:ro
      - ./hub.toml:/etc/keelmq/keelmq.toml:ro

  edge:
    <<: *broker
    volumes:
      - edge:/var/lib/keelmq
      - secrets:/etc/keelmq/secrets:ro
      - ./edge.toml:/etc/keelmq/keelmq.toml:ro

volumes:
  secrets:
  hub:
  edge:
