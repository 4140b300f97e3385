#!/bin/sh
# usage: build_worker_image.sh FOLDER DOCKERFILE SUITE
# Builds our Dockerfile as an admin would, and saves the image as FOLDER/image.tar. Slurm's source
# is the tarball from which that Debian suite builds its own. Run it as process 1 of its own mounts.
# shellcheck disable=SC2016 # the hook gets the root folder as $1
set -eu
export FOLDER="$1"

# A mirror may hold an older copy of a suite. Its signature is still checked.
bootstrap() { mmdebstrap --quiet --aptopt='Acquire::Check-Valid-Until false' "$@"; }

work=$FOLDER/work
mkdir "$work"
mount -t tmpfs tmpfs "$work"
mount -t tmpfs tmpfs /run
dockerd --log-level=error --data-root="$work/docker" --exec-opt=native.cgroupdriver=cgroupfs \
    --bridge=none --iptables=false --ip-masq=false --ip-forward=false &

bootstrap --variant=extract --include=base-files \
    --setup-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --extract-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG \
        apt-get -qq source --print-uris slurm-wlm >"$FOLDER/sources"' "$3" /dev/null
source=$(sed -n "s/^'\(.*orig\.tar\.[a-z0-9]*\)' .*/\1/p" "$FOLDER/sources")
version=${source##*_}

# The Dockerfile's default base, python:3.12-slim, is this suite with Python.
bootstrap --variant=apt --include=python3 trixie "$work/base.tar"
docker import "$work/base.tar" base
docker build --network=host --tag=worker --build-arg=BASE_IMAGE=base \
    --build-arg=SLURM_VERSION="${version%.orig.*}" --build-arg=SLURM_SOURCE="$source" - <"$2"
docker save --output="$FOLDER/image.tar" worker
kill $!
wait
