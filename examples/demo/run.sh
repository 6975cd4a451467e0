#!/usr/bin/env bash
# Plans a small transformer for 2 ranks, trains it on partita's own sources, and scores it.
# usage: ./dev demo
set -euo pipefail

here=$(dirname "${BASH_SOURCE[0]}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
job=("$here/config.json" --seq 64 --batch 16)

echo "== The text"
python3 "$here/text.py" prepare "$work"

printf '\n== Planning\n'
partita plan "${job[@]}" --devices 2 -o "$work/plan.textproto"

printf '\n== Training that plan on 2 ranks\n'
partita train "${job[@]}" --ranks 2 --device cpu --plan "$work/plan.textproto" --data "$work/train.txt" \
  --steps 600 --lr 4e-3 --lr-schedule cosine --warmup 30 --clip 1 \
  --save "$work/weights.safetensors"

printf '\n== Evaluating on the held-out files\n'
partita eval "${job[@]}" --device cpu --weights "$work/weights.safetensors" \
  --data "$work/test.txt" --json >"$work/eval.json"
python3 "$here/text.py" judge "$work"
