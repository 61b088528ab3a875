#!/bin/sh
# in_layer.sh LAYER ROOT CMD...: runs CMD with the /usr of ROOT, and that of LAYER on top. It changes neither.
exec unshare --mount sh -ec 'mount -t overlay none -o "lowerdir=$1/usr:$2/usr" /usr; shift 2; exec "$@"' sh "$@"
