#!/usr/bin/env bash
# Trains a pipeline across two hosts over TCP, and compares its loss with one device's. The hosts
# are network namespaces, which vanish with their processes.
# usage: ./dev run examples/two_hosts/run.sh
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ${1:-} != --as-first-host ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  # When the first process of a PID namespace ends, the kernel ends all the others.
  TMPDIR=$work timeout --signal=KILL 180 \
    unshare --map-root-user --net --uts --pid --mount-proc --fork --kill-child \
    bash "$here/run.sh" --as-first-host
  exit
fi

unshare --net --uts sleep infinity &
second=$!
until [[ $(<"/proc/$second/comm") == sleep ]]; do sleep 0.05; done

# mpirun calls this as it would ssh, with a host and a command.
cat >"$TMPDIR/enter" <<END
#!/bin/sh
shift
exec nsenter --target $second --net --uts sh -c "\$*"
END
chmod +x "$TMPDIR/enter"

set_up() { echo "hostname $1 && ip address add $2/24 dev $1 && ip link set $1 up && ip link set lo up"; }
ip link add first type veth peer name second netns "$second"
sh -c "$(set_up first 10.77.0.1)"
"$TMPDIR/enter" second "$(set_up second 10.77.0.2)"
printf '%s slots=1\n' 10.77.0.1 10.77.0.2 >"$TMPDIR/hostfile"

cat "$here"/../../program/*.cc >"$TMPDIR/text.txt"
job=("$here/../demo/config.json" --seq 64 --batch 32 --data "$TMPDIR/text.txt" --steps 20
  --device cpu --threads 1 --json)
mpirun --allow-run-as-root --hostfile "$TMPDIR/hostfile" -np 2 --bind-to none \
  --prtemca plm_ssh_agent "$TMPDIR/enter" \
  --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include 10.77.0.0/24 \
  "$(command -v partita)" train "${job[@]}" --stages 2 --microbatches 4 >"$TMPDIR/two.json"
partita train "${job[@]}" >"$TMPDIR/one.json"

python3 - "$TMPDIR/two.json" "$TMPDIR/one.json" <<'END'
import json, sys

two, one = (json.load(open(path))["loss"] for path in sys.argv[1:])
link = next(line.split() for line in open("/proc/net/dev") if "first:" in line)
print(f"loss on two hosts {two:.6f}, on one device {one:.6f}")
print(f"the first host received {int(link[1]) / 1e6:.1f} MB and sent {int(link[9]) / 1e6:.1f} MB")
sys.exit(None if abs(two - one) < 1e-4 else "The losses differ.")
END
