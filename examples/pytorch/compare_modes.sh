#!/usr/bin/env bash
# Runs compare_modes.py, with the same arguments, in a network namespace that has only loopback.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

isolate=(unshare --net)
((EUID == 0)) || isolate+=(--user --map-root-user)
exec env -u http_proxy -u https_proxy -u HTTP_PROXY -u HTTPS_PROXY \
  PATH="$PATH:/usr/sbin:/sbin" PYTHONPATH="$root" MPLBACKEND=agg \
  STEPWELL_SERVER="${STEPWELL_SERVER:-$root/build/bin/stepwell-server}" \
  "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
  "${PYTHON:-python}" "$root/examples/pytorch/compare_modes.py" "$@"
