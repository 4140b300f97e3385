#!/bin/sh
# usage: build_boot_image.sh FOLDER [PACKAGE...]
# Makes a boot disk of Debian's newest suite in FOLDER, with its kernel, and a mirror of the
# packages that a host may install. The files of guest/ stand for those that Google adds.
# shellcheck disable=SC2016 # each hook gets the root folder as $1
set -eu
export FOLDER="$1" GUEST="${0%/*}/guest"
shift
mkdir "$FOLDER/mirror"
# A mirror may hold an older copy of the suite. Its signature is still checked.
mmdebstrap --quiet --variant=apt --aptopt='Acquire::Check-Valid-Until false' \
    --include="apparmor apt-utils curl dbus e2fsprogs initramfs-tools iproute2 kmod mount procps" \
    --include="adduser iptables keyutils rpcbind ucf" \
    --include="linux-image-cloud-amd64 python3 systemd-sysv udev util-linux $*" \
    --essential-hook='cp -r "$GUEST/etc/initramfs-tools" "$1/etc"' \
    --customize-hook='
        chroot "$1" apt-get -qq --download-only -o Dir::Cache::Archives=/tmp \
            install docker.io docker-cli nfs-common
        chroot "$1" sh -c "cd /tmp && apt-ftparchive packages . >Packages"
        mv "$1"/tmp/*.deb "$1/tmp/Packages" "$FOLDER/mirror"' \
    --customize-hook='cp "$1"/boot/vmlinuz-* "$FOLDER/kernel"' \
    --customize-hook='cp "$1"/boot/initrd.img-* "$FOLDER/initrd"' \
    --customize-hook='cp -r "$GUEST/." "$1"' \
    --customize-hook='chroot "$1" systemctl --quiet enable \
        systemd-networkd systemd-network-generator startup-script.service shell.socket' \
    sid "$FOLDER/root"
root=$FOLDER/root
rm -f "$root/etc/apt/sources.list" "$root/etc/hostname" "$root"/boot/*
# An emulated CPU takes minutes to compile the profiles of programs that no host has.
find "$root/etc/apparmor.d" -maxdepth 1 -type f ! -name runc -delete
mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$root" "$FOLDER/disk" 4G
rm -rf --one-file-system "$root"
