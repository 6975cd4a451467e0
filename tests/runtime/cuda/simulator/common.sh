# What the tests that run the program on simulated GPUs share. Source it.
set -euo pipefail

built=$PWD
simulator=$built/tests/runtime/cuda/simulator
cd "$TEST_TMPDIR"
mkdir bin && cp "$built/bin/partita" "$simulator"/lib{cuda.so.1,partita_cuda.so} bin
export LD_LIBRARY_PATH=$PWD/bin XDG_CACHE_HOME=$PWD TMPDIR=$PWD
# Words in a seeded order. On a text that changes, some day a step would magnify the rounding.
awk 'BEGIN {
  count = split("each rank holds a part of the model and runs its own program over one arena", words)
  for (state = i = 1; i <= 8000; ++i) {
    state = state * 75 % 65537
    printf "%s%s", words[state % count + 1], i % 12 ? " " : ".\n"
  }
}' >data.txt

fail() {
  echo "FAILED in ${FUNCNAME[*]:1}, at lines ${BASH_LINENO[*]}: $*"
  tail -n 30 err
  exit 1
}

# usage: gpt2 LAYERS WIDTH
gpt2() {
  echo "{\"model_type\": \"gpt2\", \"vocab_size\": 259, \"n_embd\": $2, \"n_layer\": $1,
         \"n_head\": 2, \"n_positions\": 16}" >config.json
}

routed_model() {
  echo '{"model_type": "qwen3_moe", "vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 1,
         "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "num_experts": 8,
         "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": true}' >config.json
}

# usage: run STATUS RANKS ARG...   Each rank first evaluates $each_rank, in which $rank is its number.
run() {
  local status=0 launcher=()
  (($2 == 1)) || launcher=(mpirun --allow-run-as-root --oversubscribe --bind-to none -np "$2")
  timeout "${seconds:-200}" "${launcher[@]}" \
    bash -c "rank=\${OMPI_COMM_WORLD_RANK:-0}; ${each_rank:-:}; exec bin/partita \"\$@\"" - \
    "${@:3}" >out 2>err </dev/null || status=$?
  ((status == $1)) || fail "the status is $status, not $1"
}

# usage: field NAME FILE
field() { sed -n "s/.*\"$1\": *\([^,}]*\).*/\1/p" "$2"; }

# usage: train STATUS RANKS ARG...   It leaves the losses in the file `losses`.
train() {
  rm -f metrics && touch metrics
  run "$1" "$2" train config.json --data data.txt --batch 8 --seq "${seq:-4}" --steps "${steps:-3}" \
    --lr 0.01 --clip 1 --dropout "${dropout:-0}" --metrics metrics "${@:3}"
  field loss metrics >losses
}

said() { grep -q -e "$1" err || fail "it did not say: $1"; }
did_not_say() { ! grep -q -e "$1" err || fail "it said: $1"; }

# usage: holds EXPRESSION   For awk.
holds() { awk "BEGIN { exit !($1) }" || fail "it does not hold that $1"; }

# usage: follows EXPECTED ACTUAL MOST   Two files with a number on each line.
follows() {
  paste "$1" "$2" | awk -v most="$3" \
    'NF == 2 && ($1 - $2) ^ 2 < most ^ 2 { near++ } END { exit near != NR || NR == 0 }' ||
    fail "they differ: $(paste "$1" "$2")"
}

on_the_cpu() { train 0 1 --device cpu "$@" && mv losses expected; }
follows_the_cpu() { follows expected losses "$1"; }

# Runs the functions that $CASES names, or else all of these.
cases() {
  for name in ${CASES:-$*}; do ("$name"); done
}
