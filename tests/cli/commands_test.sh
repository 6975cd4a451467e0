#!/usr/bin/env bash
# Runs the program as a user does, alone and under mpirun.
set -euo pipefail

PATH=$PWD/bin:$PATH
cp -RL tests/cli/checkpoint_version_* "$TEST_TMPDIR"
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

run 0 1 eval "${job[@]}" "${data[@]}" --json
untrained=$(number loss)

run 0 1 plan model.onnxtxt --batch 4 --devices 3 --stages 2 --microbatches 2 -o plan.textproto
run 0 3 train "${job[@]}" "${data[@]}" --plan plan.textproto --steps 30 --lr 0.05 --json \
  --metrics metrics.jsonl --dump dump --save weights.safetensors
one_object steps loss step_seconds predicted_step_seconds
lines 1 'leaves out 1 row' err
lines 30 '^{"step": [0-9]*, "loss": .*, "grad_norm": .*, "lr": 0.05, "seconds": .*}$' metrics.jsonl
lines 1 '"step": 30,' metrics.jsonl
cmp plan.textproto dump/plan.textproto
for file in model graph program_{0,1,2}; do [[ -s dump/$file.txt ]] || fail "no $file.txt"; done

run 0 1 eval "${job[@]}" "${data[@]}" --weights weights.safetensors --json
trained=$(number loss)
holds "$trained < $untrained / 4 && $(number rows) == 5 && $(number accuracy) == 1"

run 0 3 eval "${job[@]}" "${data[@]}" --weights weights.safetensors --plan plan.textproto --json \
  --outputs outputs.safetensors
one_object loss accuracy rows count
near "$(number loss)" "$trained"
lines 1 '"logits".*\[5, *2\]' outputs.safetensors
# The saved logits give that loss.
near "$trained" "$(tail -c 40 outputs.safetensors | od -An -v -f -w8 |
  awk '{ sum += log(exp($1) + exp($2)) - (NR == 2 || NR == 5 ? $2 : $1) }
       END { printf "%.9f", sum / NR }')"

run 0 2 train "${job[@]}" "${data[@]}" --strategy fsdp --steps 30 --lr 0.05 --save trained.onnx
run 0 1 eval trained.onnx --batch 2 --device cpu "${data[@]}" --json
near "$(number loss)" "$trained"

run 0 2 bench "${job[@]}" --steps 2 --json
one_object step_seconds predicted_step_seconds peak_bytes predicted_peak_bytes
run 0 2 bench "${job[@]}" --steps 2 --strategy data --profile
grep -Eq '%.* MatMul$' out && grep -q 'start all' out || fail "the profile lacks a row"

run 0 2 calibrate --device cpu --seconds 0 -o cluster.textproto --json
one_object devices step_error
lines 1 '^devices: 2$' cluster.textproto
run 0 1 calibrate --device cpu --seconds 0 --precision bf16 -o alone.textproto
lines 2 'not measured' out
run 2 2 calibrate -o absent/cluster.textproto
one_message absent/cluster.textproto
lines 0 Timing err

# All three traces show the same plan, step for step.
traced=(model.onnxtxt --batch 4 --cluster cluster.textproto --strategy data --microbatches 1)
run 0 1 plan "${traced[@]}" --trace plan.json
run 0 2 bench "${traced[@]}" --device cpu --steps 1 --trace bench.json
run 0 2 train "${traced[@]}" --device cpu "${data[@]}" --steps 2 --trace train.json
products=$(grep -c '"name":"[A-Za-z]*MatMul"' plan.json)
holds "$products == 2 * 5"
for trace in plan bench train; do
  for track in 'rank 0' 'rank 1'; do lines 1 "\"name\":\"$track\"" $trace.json; done
  for track in schedule compute traffic; do lines 2 "\"name\":\"$track\"" $trace.json; done
  lines "$products" '"name":"[A-Za-z]*MatMul"' $trace.json
done
run 2 2 bench "${job[@]}" --trace absent/trace.json
one_message absent/trace.json
run 2 1 train "${job[@]}" "${data[@]}" --steps 0 --trace none.json
one_message 'at least one'

# Ranks that were given different flags find out before a step.
run 2 2 train "${job[@]}" "${data[@]}" : -np 1 partita train "${job[@]}" "${data[@]}" --lr 0.5
one_message 'disagree on --lr: 0.001 on rank 0, but 0.5 on rank 2'

# A signal ends the run at a step's end, from which another rank count goes on.
saving=(--checkpoint saved --resume --metrics resumed.jsonl --json)
stopped_at=0
for signal in USR1 TERM; do
  partita train "${job[@]}" "${data[@]}" "${saving[@]}" --steps 100000000 >out 2>err &
  until grep -qs "\"step\": $((stopped_at + 1))," resumed.jsonl; do kill -0 $! && sleep 0.05; done
  kill -s "$signal" $!
  wait $! || fail "SIG$signal did not end the run with status 0"
  lines 1 '"stopped": true' out
  stopped_at=$(number steps)
done
run 0 2 train "${job[@]}" "${data[@]}" "${saving[@]}" --steps $((stopped_at + 2))
holds "$(number steps_taken) == 2 && $(wc -l <resumed.jsonl) == $stopped_at + 2"

# Every later release must open this checkpoint, of two ranks after three steps.
run 0 1 train "${job[@]}" "${data[@]}" --lr 0.05 --steps 5 --json
unbroken=$(number loss)
run 0 1 train "${job[@]}" "${data[@]}" --lr 0.05 --steps 5 --json --checkpoint checkpoint_version_1 --resume
holds "$(number steps_taken) == 2"
near "$(number loss)" "$unbroken"

# Only the second rank reads the last row.
run 2 2 train model.onnxtxt --batch 5 --device cpu --data bad.safetensors --strategy data \
  --no-shuffle --json
one_message "bad.safetensors: row 4 of 'labels' holds 7"
[[ ! -s out ]] || fail "a failure printed a result"
# A batch is read during the step before its own, which still ends and is logged.
run 2 1 train model.onnxtxt --batch 1 --device cpu --data bad.safetensors --no-shuffle \
  --metrics early.jsonl
one_message "bad.safetensors: row 4 of 'labels' holds 7"
[[ $(wc -l <early.jsonl) == 4 ]] || fail "the steps before the bad row were not all logged"
# Only the first rank writes.
run 2 2 train "${job[@]}" "${data[@]}" --save absent/weights.safetensors
one_message absent/weights.safetensors
run 2 2 train "${job[@]}" "${data[@]}" --plan plan.textproto
one_message 'rank count of 3'
run 2 2 train "${job[@]}" "${data[@]}" --lr fast
one_message --lr
run 3 2 train "${job[@]}" "${data[@]}" --memory-limit 1kB
one_message 'the smallest needs'
run 1 2 train "${job[@]}" "${data[@]}" --optimizer sgd --lr 1e9 --weight-decay 1e9 --steps 50
one_message 'not finite'
run 1 2 train "${job[@]}" "${data[@]}" --steps 1000000 --metrics /dev/full
one_message 'cannot write /dev/full'
