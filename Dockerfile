# Ferrule and the stock RDMA tools. Make the package first:
#
#     scripts/package && docker build --tag ferrule .
#
# BASE is a Debian or Ubuntu image with the libibverbs of rdma-core 36 or later.
ARG BASE=debian:bookworm-slim
FROM $BASE

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-utils iproute2 perftest rdmacm-utils \
    && rm -rf /var/lib/apt/lists/*

COPY build/ferrule_*.deb /tmp/
RUN dpkg --install /tmp/ferrule_*.deb && rm /tmp/ferrule_*.deb

# Unlike an entry point, this also reaches `docker exec` and a pod's own command.
ENV LD_PRELOAD=libferrule.so
CMD ["ibv_devinfo"]
