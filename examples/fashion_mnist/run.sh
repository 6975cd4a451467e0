#!/usr/bin/env bash
# Trains a convolutional network on Fashion-MNIST on 2 ranks, then scores it on the test set.
# usage: ./dev run examples/fashion_mnist/run.sh [OUTPUT_FOLDER [IDX_FOLDER]]
set -euo pipefail

here=$(dirname "${BASH_SOURCE[0]}")
output=${1:-$(mktemp -d)}

python3 "$here/prepare.py" "$output" "${@:2}"

# An epoch is 600 steps, and the learning rate falls to 0 over two.
mpirun --allow-run-as-root --oversubscribe -np 2 \
  partita train "$here/model.onnxtxt" --weights random --data "$output/train.safetensors" \
  --batch 100 --epochs 2 --lr 2e-3 --lr-schedule cosine --warmup 50 --decay-steps 1200 \
  --save "$output/weights.safetensors"

partita eval "$here/model.onnxtxt" --weights "$output/weights.safetensors" \
  --data "$output/test.safetensors" --batch 100

echo "The data and the trained weights are in $output" >&2
