#!/usr/bin/env bash
# Runs mpirun over two hosts that a slow link joins.
# usage: slow_link.sh RATE MPIRUN_ARGUMENT...
set -euo pipefail

if [[ $1 != --as-first-host ]]; then
  exec "$(dirname "${BASH_SOURCE[0]}")/../../examples/two_hosts/hosts.sh" \
    bash "${BASH_SOURCE[0]}" --as-first-host "$@"
fi
rate=$2

# A wire saves up nothing while it idles, so the bucket holds only a few packets.
slow_down() {
  echo "ip link set $1 mtu 9000 && tc qdisc add dev $1 root tbf rate $rate burst 32kb limit 16mb"
}
sh -c "$(slow_down first)"
"$TMPDIR/enter" second "$(slow_down second)"

"$TMPDIR/mpirun" "${@:3}"
