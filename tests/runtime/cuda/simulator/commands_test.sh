#!/usr/bin/env bash
# Runs the program as a user does, on a simulated GPU.
set -euo pipefail

built=$PWD
simulator=$built/tests/runtime/cuda/simulator
cd "$TEST_TMPDIR"
cp "$built/bin/partita" "$simulator"/lib{cuda.so.1,partita_cuda.so} .
export LD_LIBRARY_PATH=$PWD XDG_CACHE_HOME=$PWD SIMULATED_GPUS=9

fail() {
  echo "FAILED at line ${BASH_LINENO[-2]}: $*"
  tail -n 30 err
  exit 1
}

echo '{"model_type": "gpt2", "vocab_size": 259, "n_embd": 16, "n_layer": 1, "n_head": 2}' >config.json
seq 1000 >data.txt

# usage: train STATUS RANKS ARG...   It leaves the losses in the file `losses`.
train() {
  local status=0 launcher=()
  (($2 == 1)) || launcher=(mpirun --allow-run-as-root --oversubscribe -np "$2")
  rm -f metrics && touch metrics
  timeout 200 "${launcher[@]}" ./partita train config.json --data data.txt --batch 4 --seq 8 \
    --steps 4 --lr 0.01 --clip 1 --dropout 0 --metrics metrics "${@:3}" 2>err </dev/null || status=$?
  ((status == $1)) || fail "the status is $status, not $1"
  sed 's/.*"loss": *\([^,]*\),.*/\1/' metrics >losses
}

said() { grep -q -e "$1" err || fail "it did not say: $1"; }

follows_the_cpu() {
  paste expected losses | awk -v most="$1" \
    'NF == 2 && ($1 - $2) ^ 2 < most ^ 2 { near++ } END { exit near != 4 }' ||
    fail "the losses differ: $(paste expected losses)"
}

train 0 1 --device cpu
mv losses expected
train 0 1 --device cuda
follows_the_cpu 1e-4
train 0 1 --device cuda --precision bf16
follows_the_cpu 2e-2
train 0 2 --device cuda --strategy fsdp
said 'up to 2 ranks share each'
follows_the_cpu 1e-4

SIMULATED_OLD_DRIVER=1 train 2 1 --device cuda
said 'supports CUDA 11.4, .* install a newer driver'
SIMULATED_GPUS=7 train 0 1
said 'runs on the CPU, as GPU 0 .* is older than'

# The real library, made to ask for a cuDNN that there is not.
rm libpartita_cuda.so
LC_ALL=C sed 's/libcudnn\.so\.[0-9]/libcudnn.so.0/g' "$built/lib/libpartita_cuda.so" >libpartita_cuda.so
train 2 1 --device cuda
said 'libcudnn.so.0: .* Install cuDNN and put its libraries on LD_LIBRARY_PATH'
