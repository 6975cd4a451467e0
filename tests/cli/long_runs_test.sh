#!/usr/bin/env bash
# What a long run needs: agreement, signals, stored checkpoints, validation and the timeout.
cp -RL tests/cli/checkpoint_version_* tests/cli/first_release/* "$TEST_TMPDIR"
source tests/cli/common.sh

# Ranks that were given different flags find out before a step.
run 2 2 train "${job[@]}" "${data[@]}" : -np 1 partita train "${job[@]}" "${data[@]}" --lr 0.5
one_message 'disagree on --lr: none on rank 0, but 0.5 on rank 2'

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

# Every later release must open these checkpoints, of two ranks after three steps.
run 0 1 train "${job[@]}" "${data[@]}" --lr 0.05 --steps 5 --json
unbroken=$(number loss)
for step in 1 2; do cp -r checkpoint_version_1/step-0000000{3,$step}; done
run 0 1 train "${job[@]}" "${data[@]}" --lr 0.05 --steps 5 --json --checkpoint checkpoint_version_1 --resume
holds "$(number steps_taken) == 2"
near "$(number loss)" "$unbroken"
lines 1 'version 1 keeps neither the rate' err
holds "$(ls -d checkpoint_version_1/step-* | wc -l) == 3"
run 0 1 train model.onnxtxt --device cpu "${data[@]}" --steps 5 --json --checkpoint checkpoint_version_2 --resume
holds "$(number steps_taken) == 2"
near "$(number loss)" "$unbroken"

# The first release wrote these after one step, of models that now import otherwise.
tokens=(--seq 3 --dropout 0 --data tokens.bin --token-type uint16)
# usage: resume_first NAME NOTICE LOSS2 LOSS4 ARG...   The losses are that release's, of two steps.
resume_first() {
  local flags=("${@:5}" --batch 4 --device cpu --lr 0.05 --json --checkpoint "$1.checkpoint" --resume)
  run 0 1 train "${flags[@]}" --steps 2
  near "$(number loss)" "$3"
  lines 1 "a fresh run would $2" err
  run 0 1 train "${flags[@]}" --steps 4
  holds "$(number steps_taken) == 2"
  near "$(number loss)" "$4"
}
resume_first tied "tie 'onnx::MatMul_7' to 'w'" 0.5980865 0.5377902 tied.onnxtxt "${data[@]}"
resume_first folded 'need --as-exported' 0.7798538 0.5914996 folded.onnxtxt "${data[@]}"
resume_first offset "train 'offset'" 0.6539041 0.6131731 offset.onnxtxt "${data[@]}"
resume_first weighted "hold 'classes'" 0.5168043 0.4321189 weighted.onnxtxt "${data[@]}" --loss model
resume_first sigmoid 'be refused.*Sigmoid' 0.6339814 0.6214043 sigmoid.onnxtxt "${data[@]}"
cp -r head.checkpoint default_rate
run 0 1 train head "${tokens[@]}" --batch 4 --device cpu --steps 4 --json --checkpoint default_rate --resume
near "$(number loss)" 1.3920823
resume_first head "train 'lm_head.weight'" 1.3937076 1.3439131 head "${tokens[@]}"
run 0 1 train softmax.onnxtxt "${data[@]}" --batch 4 --device cpu --lr 0.05 --steps 2 --json \
  --checkpoint softmax.checkpoint --resume
holds "$(number steps_taken) == 1"
lines 1 'the loss now takes its logits' err

# usage: carry_over FLAG NAME ARG...   That release's plan or pins train today's model.
carry_over() {
  local flags=("${@:3}" --batch 4 --device cpu --lr 0.05 --steps 3 --json) alone
  run 0 1 train "${flags[@]}"
  alone=$(number loss)
  run 0 2 train "${flags[@]}" "--$1" "$2.$1.textproto"
  near "$(number loss)" "$alone"
  lines 1 'carried over by name' err
}
for name in tied offset softmax; do carry_over plan $name $name.onnxtxt "${data[@]}"; done
carry_over plan weighted weighted.onnxtxt "${data[@]}" --loss model
carry_over plan head head "${tokens[@]}"
carry_over pins tied tied.onnxtxt "${data[@]}"
planning=(plan softmax.onnxtxt --batch 4 --devices 2)
run 0 1 "${planning[@]}" --pins softmax.pins.textproto -o pinned.textproto
lines 1 'carried over by name' err
grep -m 1 '^  ranks:' pinned.textproto >first_stage
lines 1 '\[1\]' first_stage
# That release computed this model's window as a mask. Its plan and its pin split the queries.
for _ in $(seq 90); do cat tokens.bin; done >long.bin
window=(window.onnxtxt --dropout 0 --data long.bin --token-type uint16)
carry_over plan window "${window[@]}"
run 0 2 train "${window[@]}" --batch 4 --device cpu --lr 0.05 --steps 4 --json \
  --plan window.plan.textproto --checkpoint window.checkpoint --resume
holds "$(number steps_taken) == 3"
near "$(number loss)" 1.2835898
lines 0 'the loss now' err
run 0 1 plan window.onnxtxt --batch 4 --devices 2 --pins window.pins.textproto -o pinned.textproto
lines 1 'Attention" strategy: "(q)"' pinned.textproto
sed 's/Softmax_1/Softmux_1/' softmax.pins.textproto >typo.textproto
run 2 1 "${planning[@]}" --pins typo.textproto
one_message "'Softmux_1' matches no operator"
sed 's/MatMul_0/MatMul_9/' softmax.plan.textproto >typo.textproto
run 2 1 "${planning[@]}" --plan typo.textproto
one_message "omits the operator 'MatMul_0'"

# Validation comes when it is due and after the last step, and gives what `eval` would.
run 0 3 train "${job[@]}" "${data[@]}" --lr 0.05 --steps 5 --stages 2 --json --metrics validated.jsonl \
  --eval-data data.safetensors data.safetensors --eval-every 2 --save weights.safetensors
near "$(number loss)" "$unbroken"
validated=$(number eval_loss)
lines 3 '"step": [245], .*"eval_loss": [0-9].*"eval_accuracy": [0-9].*}$' validated.jsonl
lines 3 eval_loss validated.jsonl
lines 3 'validation loss' err
run 0 1 eval "${job[@]}" "${data[@]}" --weights weights.safetensors --json
near "$(number loss)" "$validated"
run 2 2 train "${job[@]}" "${data[@]}" --eval-data bad.safetensors --metrics none.jsonl --steps 3
one_message "bad.safetensors: row 4 of 'labels' holds 7"
[[ ! -s none.jsonl ]] || fail "it trained before it read the validation data"
run 2 1 train "${job[@]}" "${data[@]}" --eval-every 2
one_message 'requires --eval-data'

# A rank that stops ends them all after the timeout, with one message, and leaves none behind.
for stopped in 0 2; do
  rm -f stopped.jsonl
  timeout 100 mpirun --allow-run-as-root --oversubscribe -np 3 \
    sh -c 'echo $$ >pid$OMPI_COMM_WORLD_RANK && exec "$@"' - partita train "${job[@]}" "${data[@]}" \
    --strategy data --steps 100000000 --timeout 3 --metrics stopped.jsonl >out 2>err </dev/null &
  until [[ -s stopped.jsonl ]]; do kill -0 $! && sleep 0.05; done
  kill -STOP "$(cat pid$stopped)"
  status=0
  wait $! || status=$?
  ((status == 1)) || fail "the status is $status, not 1"
  one_message 'waited 3 seconds for an all-reduce among ranks 0, 1, 2'
  for pid in $(cat pid?); do
    timeout 10 sh -c "while grep -qs '^State:.[RSTD]' /proc/$pid/status; do sleep 0.05; done" ||
      fail "rank process $pid is still there"
  done
done

# Under mpirun's default binding, threads fit the cores, and a warning tells of idle ones.
threads() { sed -n 's/.*each rank: CPU, \([0-9]*\) thread.*/\1/p' err; }
run 0 1 train "${job[@]}" "${data[@]}"
cores=$(threads)
for ranks in 1 2 4; do
  timeout 100 mpirun --allow-run-as-root --map-by :oversubscribe -np $ranks \
    partita train "${job[@]}" "${data[@]}" >out 2>err </dev/null || fail "$ranks ranks failed"
  holds "$(threads) == 1 || $(threads) * $ranks <= $cores"
  lines $(($(threads) * ranks < cores)) "ranks use only .* of its $cores cores" err
done
