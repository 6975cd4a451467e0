# What the tests of the command line share: helpers, a small model and its data.
set -euo pipefail

PATH=$PWD/bin:$PATH
cd "$TEST_TMPDIR"

fail() {
  echo "FAILED at line ${BASH_LINENO[-2]}: $*"
  tail -n 30 out err
  exit 1
}

# usage: run STATUS RANKS ARG...   It leaves the two streams in the files `out` and `err`.
run() {
  local status=0 launcher=()
  (($2 == 1)) || launcher=(mpirun --allow-run-as-root --oversubscribe -np "$2")
  timeout 100 "${launcher[@]}" partita "${@:3}" >out 2>err </dev/null || status=$?
  ((status == $1)) || fail "the status is $status, not $1"
}

lines() { [[ $(grep -c -e "$2" "$3") == "$1" ]] || fail "$3 should have $1 lines with: $2"; }
one_message() { lines 1 '^partita:' err && lines 1 "^partita:.*$1" err; }
one_object() {
  [[ $(head -n 1 out) == '{' && $(tail -n 1 out) == '}' ]] || fail "there is more than JSON"
  for key in "$@"; do lines 1 "^  \"$key\": [0-9]" out; done
}
number() { sed -n "s/^  \"$1\": \([^,]*\),\?$/\1/p" out; }
holds() { awk "BEGIN { exit !($1) }" || fail "it is not so that $1"; }
near() { holds "($1 - $2) ^ 2 < 1e-10"; }

# Five rows of two bytes, whose label says which is the larger. The last label is the argument.
write_data() {
  printf '\0\1\0\0\0\0\0\0%-256s' '{"x": {"dtype": "U8", "shape": [5, 2], "data_offsets": [0, 10]},
    "labels": {"dtype": "U8", "shape": [5], "data_offsets": [10, 15]}}'
  printf '\1\0\0\1\2\0\2\1\0\2\0\1\0\0%b' "\\0$1"
}
write_data 1 >data.safetensors
write_data 7 >bad.safetensors
cat >model.onnxtxt <<'END'
<ir_version: 10, opset_import: ["" : 18]>
small (float[batch, 2] x) => (float[batch, 2] logits)
<float[2, 3] w1 = {0.1, -0.2, 0.3, 0.4, 0.5, -0.6}, float[3, 2] w2 = {0.3, 0.2, -0.1, 0.6, 0.1, 0.4}>
{
  product = MatMul (x, w1)
  hidden = Tanh (product)
  logits = MatMul (hidden, w2)
}
END
job=(model.onnxtxt --batch 4 --device cpu)
data=(--data data.safetensors)
