#!/usr/bin/env bash
# Trains a pipeline across two hosts over TCP, and compares its loss with one device's.
# usage: ./dev run examples/two_hosts/run.sh
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ${1:-} != --as-first-host ]]; then
  exec "$here/hosts.sh" timeout --signal=KILL 180 bash "$here/run.sh" --as-first-host
fi

cat "$here"/../../program/*.cc >"$TMPDIR/text.txt"
job=("$here/../demo/config.json" --seq 64 --batch 32 --data "$TMPDIR/text.txt" --steps 20
  --device cpu --threads 1 --json)
"$TMPDIR/mpirun" --allow-run-as-root -np 2 --bind-to none \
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
