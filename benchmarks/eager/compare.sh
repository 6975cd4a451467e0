#!/usr/bin/env bash
# Times an eager Add on 42 floats, with its result's allocation and release, against libtorch's.
# usage: ./dev peers benchmarks/eager/compare.sh
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
torch=$(python3 -c 'import sys; print(sys.prefix)')

./dev bazel build --show_result=0 //benchmarks/eager:add
"$CXX" -std=c++20 -O2 -I. -isystem "$torch/include" benchmarks/eager/torch_add.cpp -o "$work/torch_add" \
  -L"$torch/lib" -Wl,-rpath,"$torch/lib" -ltorch_cpu -lc10
for _ in 1 2 3 4 5; do
  bazel-bin/benchmarks/eager/add >>"$work/partita"
  "$work/torch_add" >>"$work/torch"
done
least() { sort -g "$work/$1" | head -n 1; }
awk -v ours="$(least partita)" -v theirs="$(least torch)" \
  'BEGIN { printf "partita %.0f ns, libtorch %.0f ns: %.2f of its time\n", ours, theirs, ours / theirs }'
