#!/bin/sh
# container.sh ROOT CGROUP PROGRAM ARGUMENT...: runs PROGRAM as a container engine would. ROOT is its image, on a
# read-only overlay, and it has mount, pid, network, user and time namespaces of its own. It shares this folder.
set -eu
if [ "$1" != --unshared ]; then
  echo $$ >"$2/cgroup.procs"
  exec unshare --mount --propagation private sh "$0" --unshared "$@"
fi
root=$2 program=$4
shift 4

mkdir layer merged
mount -t tmpfs tmpfs layer
mkdir -p layer/shared layer/old "layer$(dirname "$root")"
# The program names its loader and libraries by their paths on the host.
ln -s / "layer$root"
cp "$program" layer/program
mount -t overlay overlay -o "ro,lowerdir=layer:$root" merged
for folder in dev sys proc; do mount --rbind /$folder merged/$folder; done
mount -t tmpfs tmpfs merged/tmp
mount --bind . merged/shared
cd merged
pivot_root . old
cd /shared
umount -l /old
exec unshare --user --map-root-user --net --pid --fork --mount-proc --time --boottime 100000 /program "$@"
