# A worker image: yours, plus munge and Slurm. The base must be Debian 12, Ubuntu 22.04 or newer.
#
#   slurm-tpu print dockerfile | docker build -t us-docker.pkg.dev/PROJECT/slurm/worker:1 \
#       --build-arg BASE_IMAGE=my-training-image --build-arg SLURM_VERSION=24.11.5 -
#
# Use the controller's version (`slurmctld -V`): slurmd must never be the newer of the two.
# The source is SchedMD's release or, as old releases are withdrawn, the same version's tag on GitHub.
# To build from a tarball of your own and no other, pass its URL as SLURM_SOURCE.
# PACKAGES adds packages to the image, and Slurm is built with them: libpmix-dev gives it PMIx.
# `slurm-tpu render` names those that your slurm.conf needs.

ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
USER root
ARG SLURM_VERSION
ARG SLURM_SOURCE
ARG PACKAGES
ARG SLURM_RELEASES=https://download.schedmd.com/slurm
ARG SLURM_TAGS=https://github.com/SchedMD/slurm/archive/refs/tags
RUN : "${SLURM_VERSION:?pass --build-arg SLURM_VERSION with the version that slurmctld -V prints}"
# Without D-Bus's headers, configure silently leaves out cgroup v2, which TPU VMs use.
# Without libjwt's, it leaves out auth/slurm, which Slurm has from 23.11.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    bzip2 ca-certificates curl gcc libc6-dev libdbus-1-dev libhwloc-dev libjson-c-dev \
    libjwt-dev liblua5.3-dev liblz4-dev libmunge-dev libnuma-dev libyaml-dev make perl \
    pkg-config python3 ${PACKAGES}
WORKDIR /tmp/slurm
# 24.11.5 is tagged slurm-24-11-5-1. A version such as 25.11.0-0rc1 brings its own last part.
RUN fetch() { \
        echo "Fetching $1" >&2 && curl -fsSL -o ../slurm.tar "$1" && tar -tf ../slurm.tar | grep -q .; \
    }; \
    case "${SLURM_VERSION}" in *-*) release="${SLURM_VERSION}" ;; *) release="${SLURM_VERSION}-1" ;; esac; \
    if [ -n "${SLURM_SOURCE}" ]; then \
        fetch "${SLURM_SOURCE}"; \
    else \
        fetch "${SLURM_RELEASES}/slurm-${SLURM_VERSION}.tar.bz2" \
            || fetch "${SLURM_TAGS}/slurm-$(echo "${release}" | tr . -).tar.gz"; \
    fi || { echo "No source for Slurm ${SLURM_VERSION}: check it, or SLURM_SOURCE" >&2; exit 1; }; \
    tar -xf ../slurm.tar --strip-components=1
# configure looks for PMIx only where it is told to.
RUN ./configure --prefix=/usr/local --sysconfdir=/etc/slurm --disable-slurmrestd --disable-static \
        $(find /usr/lib -maxdepth 2 -name pmix2 -printf '--with-pmix=%p') \
    && make -j"$(nproc)" \
    && make install-strip DESTDIR=/staged \
    && test -e /staged/usr/local/lib/slurm/cgroup_v2.so \
    && { test ! -d src/plugins/auth/slurm || test -e /staged/usr/local/lib/slurm/auth_slurm.so; }

FROM ${BASE_IMAGE}
USER root
ARG PACKAGES
# The package makes a key of its own. The cluster's arrives at boot.
# libjwt's package has another number in each release of Debian and Ubuntu.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    libdbus-1-3 libhwloc15 libjson-c5 '^libjwt[0-9]+$' liblua5.3-0 liblz4-1 libnuma1 libyaml-0-2 \
    mount munge xauth ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* /etc/munge/munge.key
COPY --from=build /staged/usr/local/bin /usr/local/bin
COPY --from=build /staged/usr/local/lib /usr/local/lib
COPY --from=build /staged/usr/local/sbin/slurmd /staged/usr/local/sbin/slurmstepd /usr/local/sbin/
RUN ldconfig && /usr/local/sbin/slurmd -V
# `slurm-tpu check` reads this from the registry, to compare it with the controller's version.
ARG SLURM_VERSION
LABEL slurm-tpu.slurm-version=${SLURM_VERSION}
