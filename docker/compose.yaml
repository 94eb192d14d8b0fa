# Three nodes: `docker compose up -d`. See docs/docker.md.

x-node: &node
  image: keelmq
  pull_policy: never
  restart: unless-stopped
  depends_on:
    secrets: { condition: service_completed_successfully }

x-config: &config
  KEELMQ_AUTH__PASSWORD_FILE: /etc/keelmq/secrets/passwd
  KEELMQ_CLUSTER__SECRET_FILE: /etc/keelmq/secrets/cluster.secret
  KEELMQ_CLUSTER__BIND: 0.0.0.0:7883
  KEELMQ_CLUSTER__SEEDS: node1:7883,node2:7883,node3:7883

services:
  # Makes the cluster's secret and the password of the user `keelmq`, the first time only.
  secrets:
    image: keelmq
    build: { context: .., dockerfile: docker/Dockerfile }
    network_mode: none
    healthcheck: { disable: true }
    volumes: ["secrets:/etc/keelmq/secrets"]
    working_dir: /etc/keelmq/secrets
    entrypoint: [sh, -euc]
    command:
      - |
        test -e passwd && exit
        umask 077
        od -An -N32 -w32 -tx1 /dev/urandom | tr -d ' ' >cluster.secret
        od -An -N16 -tx1 /dev/urandom | tr -d ' ' >password
        keelmq passwd passwd keelmq <password

  node1:
    <<: *node
    environment:
      <<: *config
      KEELMQ_NODE__NAME: node1
      KEELMQ_CLUSTER__ADVERTISE: node1:7883
    ports: ["${NODE1_BIND:-127.0.0.1:1883}:1883"]
    volumes: ["node1:/var/lib/keelmq", "secrets:/etc/keelmq/secrets"]

  node2:
    <<: *node
    environment:
      <<: *config
      KEELMQ_NODE__NAME: node2
      KEELMQ_CLUSTER__ADVERTISE: node2:7883
    ports: ["${NODE2_BIND:-127.0.0.1:1884}:1883"]
    volumes: ["node2:/var/lib/keelmq", "secrets:/etc/keelmq/secrets"]

  node3:
    <<: *node
    environment:
      <<: *config
      KEELMQ_NODE__NAME: node3
      KEELMQ_CLUSTER__ADVERTISE: node3:7883
    ports: ["${NODE3_BIND:-127.0.0.1:1885}:1883"]
    volumes: ["node3:/var/lib/keelmq", "secrets:/etc/keelmq/secrets"]

  # Starts only when it is named. Another node can then be drained.
  node4:
    <<: *node
    profiles: [spare]
    environment:
      <<: *config
      KEELMQ_NODE__NAME: node4
      KEELMQ_CLUSTER__ADVERTISE: node4:7883
    ports: ["${NODE4_BIND:-127.0.0.1:1886}:1883"]
    volumes: ["node4:/var/lib/keelmq", "secrets:/etc/keelmq/secrets"]

volumes:
  secrets:
  node1:
  node2:
  node3:
  node4:
