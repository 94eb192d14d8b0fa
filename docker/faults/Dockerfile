# The broker's image, with what it takes to cut a node off.
ARG IMAGE=keelmq
FROM $IMAGE
USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends iptables jq \
    && rm -r /var/lib/apt/lists/*
USER 1883:1883
