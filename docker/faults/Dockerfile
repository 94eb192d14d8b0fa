# The broker's image, with what it takes to cut a node off, to delay its syncs and to damage its files.
ARG IMAGE=keelmq
FROM $IMAGE
USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends iptables jq strace \
    && rm -r /var/lib/apt/lists/*
COPY harm /usr/local/bin/
USER 1883:1883
