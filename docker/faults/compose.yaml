# What ./run lays over the cluster of ../compose.yaml.

x-node: &node
  image: keelmq-faults
  # A node that ends by itself must fail the run.
  restart: "no"
  cap_add: [NET_ADMIN, SYS_PTRACE]
  healthcheck: { disable: true }
  environment:
    # So that a partition can outlast it.
    KEELMQ_CLUSTER__REPLACE_AFTER: 1m

# Small enough to fill.
x-disk: &disk
  driver_opts: { type: tmpfs, device: tmpfs, o: "size=1g,uid=1883,gid=1883,mode=700" }

services:
  secrets: { image: keelmq-faults }
  node1: { <<: *node, container_name: keelmq-faults-node1 }
  node2: { <<: *node, container_name: keelmq-faults-node2 }
  node3: { <<: *node, container_name: keelmq-faults-node3 }
  node4: { <<: *node, container_name: keelmq-faults-node4 }

  # Fills and wipes the disks, and keeps each mounted while its node is down.
  disks:
    image: keelmq-faults
    pull_policy: never
    container_name: keelmq-faults-disks
    network_mode: none
    healthcheck: { disable: true }
    entrypoint: [sleep, infinity]
    stop_signal: SIGKILL
    volumes: ["node1:/disks/node1", "node2:/disks/node2", "node3:/disks/node3", "node4:/disks/node4"]

volumes:
  node1: *disk
  node2: *disk
  node3: *disk
  node4: *disk
