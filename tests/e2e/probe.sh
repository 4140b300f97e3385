#!/bin/sh
# Writes down all that a task sees, one file for each kind, for test_parity.py.
#
# usage: probe.sh FOLDER [ARGUMENT...]

PATH=/usr/bin:/bin
folder=$1 && shift
cat /proc/$$/environ >"$folder/environment"
printf '<%s>' "$@" >"$folder/arguments"
cat >"$folder/stdin"
pwd -P >"$folder/working_folder"
umask >"$folder/umask"
cat /proc/$$/limits >"$folder/limits"
user=$(id -un)
{ id -u && id -g && id -gn && id "$user" && getent passwd "$user"; } >"$folder/account" 2>&1
id >"$folder/groups" 2>&1
cat /home/lab/for-the-lab >"$folder/shared_file" 2>&1
exec grep -E '^Sig(Blk|Ign)' /proc/self/status >"$folder/signals"
