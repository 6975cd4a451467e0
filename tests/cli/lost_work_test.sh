#!/usr/bin/env bash
# No slip destroys a file or loses a run.
source tests/cli/common.sh

# Every name, link and content in the folder, but for the last command's two streams.
state() { find . ! -name out ! -name err -printf '%p %l\n' -type f -exec cksum {} + | sort | cksum; }
# usage: refused MESSAGE ARG...   The command must also change no file.
refused() {
  local before
  before=$(state)
  run 2 1 "${@:2}"
  one_message "$1"
  [[ $(state) == "$before" ]] || fail "a refused command changed a file"
}
rate() { sed -n '$s/.*"lr": \([^,]*\),.*/\1/p' "$1"; }
# usage: started FILE ARG...   Trains in the background, until FILE has a step's metrics.
started() {
  env --default-signal=INT,HUP partita train "${@:2}" --steps 100000000 --metrics "$1" >out 2>err &
  until [[ -s $1 ]]; do kill -0 $! && sleep 0.02; done
}

mkdir -p source/additional_chat_templates
echo '{"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 2}' >source/config.json
printf '\xef\xbb\xbfa b\n' >source/merges.txt
echo '{{ usual }}' >source/chat_template.jinja
echo '{{ tools }}' >source/additional_chat_templates/tool_use.jinja
printf '%s\0' {a..z} {A..Z} >tokens.bin
tokens=(--data tokens.bin --batch 2 --seq 4 --device cpu)

# The rate is low for a Hugging Face model's weights alone, and the run says so.
run 0 1 train source "${tokens[@]}" --steps 1 --save base --metrics base/log.jsonl
lines 1 '^Learning rate: 0.001 (the default' err
for start in base 'source --weights base' 'source/config.json --weights base/model.safetensors'; do
  run 0 1 train $start "${tokens[@]}" --steps 1 --metrics rate.jsonl
  lines 1 '^Learning rate: 2e-05 (the default for fine-tuning' err
  holds "$(rate rate.jsonl) == 2e-5"
done
for start in '--weights random' '--lr 0.001'; do
  run 0 1 train base $start "${tokens[@]}" --steps 1 --metrics rate.jsonl --checkpoint "from${start##* }"
  run 0 1 train base "${tokens[@]}" --steps 2 --metrics rate.jsonl --checkpoint "from${start##* }" --resume
  holds "$(rate rate.jsonl) == 0.001"
done
refused 'above the default rate' train base "${tokens[@]}" --lr-schedule linear --min-lr 1e-4

# The checkpoint says whether the head is tied, whatever weights the run began with.
mkdir untied && sed 's/}/, "tie_word_embeddings": false}/' source/config.json >untied/config.json
run 0 1 train untied "${tokens[@]}" --steps 1 --save apart.safetensors
run 0 1 train source "${tokens[@]}" --weights apart.safetensors --steps 1 --checkpoint own_head
run 0 1 train source "${tokens[@]}" --steps 2 --checkpoint own_head --resume
lines 1 'name: "lm_head.weight"' own_head/step-00000002/manifest.textproto

# No output is an input, by any path or link.
run 0 1 plan "${job[@]:0:3}" --devices 1 -o plan.textproto
run 0 1 train "${job[@]}" "${data[@]}" --save weights.safetensors --checkpoint run --metrics m.jsonl
run 0 1 train "${job[@]}" "${data[@]}" --save model.onnx --dump dump --trace dump/trace.json
echo 'version: 1' >pins.textproto
cat >cluster.textproto <<'END'
version: 1 devices: 1 devices_per_node: 1 inside_node { bandwidth: 1e9 }
device { memory_bytes: 1e9 matrix_flops_16: 1e9 matrix_flops_32: 1e9 matrix_flops_64: 1e9
         vector_flops: 1e9 memory_bandwidth: 1e9 }
END
ln data.safetensors hard.safetensors
ln -s data.safetensors soft.safetensors
ln -s later.json dangling.json
ln run/step-00000001/manifest.textproto manifest
ln -f tokens.bin dump/graph.txt
mkdir sharded && cp source/config.json sharded && cp base/model.safetensors sharded/part.safetensors
echo '{"weight_map": {"transformer.wte.weight": "part.safetensors"}}' >sharded/model.safetensors.index.json

train=(train "${job[@]}" "${data[@]}")
replaces='would replace an input'
for flag in --save --metrics --trace; do
  for path in data.safetensors hard.safetensors soft.safetensors ./dump/../data.safetensors model.onnxtxt; do
    refused "$replaces" "${train[@]}" $flag $path
  done
done
refused "$replaces, --eval-data" "${train[@]}" --eval-data bad.safetensors --metrics bad.safetensors
refused "$replaces, --weights" "${train[@]}" --weights weights.safetensors --metrics weights.safetensors
refused "$replaces, --plan" "${train[@]}" --plan plan.textproto --trace plan.textproto
refused "$replaces, --plan" "${train[@]}" --plan dump/plan.textproto --dump dump
refused "$replaces, a checkpoint's" "${train[@]}" --checkpoint run --resume --metrics manifest
refused 'replaces and removes' "${train[@]}" --checkpoint run --resume --save run/step-00000001/w.safetensors
refused 'are one file' "${train[@]}" --metrics dangling.json --trace later.json
refused 'are one file' train base "${tokens[@]}" --save new --metrics new/config.json
for name in config.json model.safetensors merges.txt additional_chat_templates/tool_use.jinja; do
  refused "$replaces, the model's" train base "${tokens[@]}" --metrics base/$name
done
refused "$replaces, --weights" train source "${tokens[@]}" --weights base --metrics base/config.json
refused "$replaces" train base/config.json "${tokens[@]}" --save base/config.json
refused "$replaces" train sharded "${tokens[@]}" --weights random --save sharded/part.safetensors
refused "$replaces, the index" train base "${tokens[@]}" --metrics tokens.idx
refused "$replaces" eval "${job[@]}" "${data[@]}" --outputs hard.safetensors
refused "$replaces" eval base "${tokens[@]}" --outputs base/model.safetensors
refused "$replaces" bench "${job[@]}" --trace model.onnxtxt
for command in train eval check; do refused "$replaces" $command base "${tokens[@]}" --dump dump; done
plan=(plan model.onnx --batch 4)
refused "$replaces" "${plan[@]}" -o model.onnx
refused "$replaces, --pins" "${plan[@]}" --pins pins.textproto --report pins.textproto
refused "$replaces, --cluster" "${plan[@]}" --cluster cluster.textproto --trace cluster.textproto
refused 'are one file' "${plan[@]}" -o both --report ./both
# An ONNX model's weights may lie in a file of their own.
sed 's/w1 = {[^}]*}/w1 = ["location": "w1.data"]/' model.onnxtxt >external.onnxtxt
head -c 24 /dev/zero >w1.data
refused "$replaces, the model's" train external.onnxtxt --batch 4 "${data[@]}" --save w1.data

# A save may replace what the run started from, and a device may take several outputs.
run 0 1 "${train[@]}" --weights weights.safetensors --save weights.safetensors --metrics /dev/null --trace /dev/null
run 0 1 train model.onnx --batch 4 "${data[@]}" --save model.onnx

# A run that is refused leaves nothing, and keeps the last one's files.
outputs=(--metrics m.jsonl --checkpoint new/run --dump new/dump --save new/w.safetensors)
refused typo "${train[@]}" "${outputs[@]}" --eval-data typo.safetensors
refused 'holds 7' train model.onnxtxt --batch 5 --data bad.safetensors "${outputs[@]}"
refused typo train base "${tokens[@]}" --save tuned --eval-data typo.bin
refused 'holds 7' eval "${job[@]}" --data bad.safetensors --dump new --outputs weights.safetensors
refused 'holds 7' check model.onnxtxt --batch 5 --data bad.safetensors --dump new
refused 'absent' "${plan[@]}" -o plan.textproto --dump new --explain absent

# A flag that is given wins over the checkpoint's, even at its default.
run 0 1 "${train[@]}" --steps 2 --lr 0.5 --clip 1 --no-shuffle --checkpoint kept
run 0 1 train model.onnxtxt "${data[@]}" --steps 3 --clip 0 --shuffle --checkpoint kept --resume
lines 1 "^--clip is now 0, in place of the checkpoint's 1" err
lines 1 "^--shuffle is now true" err
lines 1 '^The run keeps its settings: --batch 4 --lr 0.5$' err

# A bad row leaves a checkpoint beside the save, from which the mended data goes on.
rows=(train model.onnxtxt --batch 1 --device cpu --no-shuffle --lr 0.1)
run 0 1 "${rows[@]}" "${data[@]}" --save unbroken.safetensors
run 2 1 "${rows[@]}" --data bad.safetensors --save late.safetensors
one_message 'holds 7.*Step 4 is saved.*--checkpoint late.safetensors.checkpoint --resume'
[[ ! -e late.safetensors ]] || fail "an unfinished run was saved"
run 0 1 train model.onnxtxt "${data[@]}" --device cpu --save late.safetensors \
  --checkpoint late.safetensors.checkpoint --resume
cmp late.safetensors unbroken.safetensors
run 1 2 "${train[@]}" --steps 9 --metrics /dev/full --checkpoint full
one_message 'cannot write /dev/full.*Step 1 is saved'
lines 1 'To stop this run safely.*kill -USR1 [0-9]' err

# Ctrl-C and a terminal that closes both save.
for signal in INT HUP; do
  started $signal.jsonl "${job[@]}" "${data[@]}" --checkpoint $signal --json
  kill -s $signal $!
  wait $! || fail "SIG$signal did not end the run with status 0"
  [[ -d $(printf "$signal/step-%08d" "$(number steps)") ]] || fail "SIG$signal left no checkpoint"
done
# A second Ctrl-C ends even a save that waits for ever.
mkfifo unread
started twice.jsonl "${job[@]}" "${data[@]}" --save unread
status=0
while kill -INT $! 2>/dev/null; do sleep 0.05; done
wait $! || status=$?
holds "$status == 130"
lines 1 'A second Ctrl-C ends at once' err

# So does every signal to a command that started its own ranks, even one that mpirun gets too.
for signal in INT TERM HUP; do
  started own$signal.jsonl "${job[@]}" "${data[@]}" --ranks 2 --checkpoint own$signal --json
  kill -s $signal $! $(</proc/$!/task/$!/children)
  wait $! || fail "SIG$signal did not end the ranks with status 0"
  [[ -d $(printf "own$signal/step-%08d" "$(number steps)") ]] || fail "SIG$signal left no checkpoint"
  lines 0 'To stop this run safely' err
done
started own_twice.jsonl "${job[@]}" "${data[@]}" --ranks 2 --save unread
kill -INT $!
until grep -q 'A second Ctrl-C' err; do sleep 0.05; done
sleep 0.1 && kill -INT $!
status=0
wait $! || status=$?
holds "$status == 130"
lines 1 'A second Ctrl-C ends at once' err

# Such a run also outlives the reader of its output, however much it goes on to say.
partita train "${job[@]}" "${data[@]}" --eval-data "${data[1]}" --eval-every 5 --steps 500 \
  --ranks 2 --metrics piped.jsonl 2>&1 | true
holds "${PIPESTATUS[0]} == 0 && $(wc -l <piped.jsonl) == 500"

# A saved folder has the config and the tokenizer of the run's start, and nothing of an older one's.
cp -r base moving
mkdir -p tuned/additional_chat_templates
touch tuned/{config.json,tokenizer.json,README.md,additional_chat_templates/old.jinja}
started moving.jsonl moving "${tokens[@]}" --save tuned
echo '{}' | tee moving/config.json >moving/merges.txt
rm -r moving/additional_chat_templates
kill $!
wait $! || fail "the run did not save"
diff -r -x model.safetensors -x log.jsonl -x README.md base tuned
cmp source/merges.txt tuned/merges.txt
[[ -e tuned/README.md && -s tuned/additional_chat_templates/tool_use.jinja ]] || fail "wrong files"

# Weights are not saved into another ONNX model than they were trained in.
for edit in s/Tanh/Relu/ 's/power = {1}/power = {3}/'; do
  rm -rf edited.*
  sed 's/^<float/<float power = {1}, float/; s/hidden = Tanh (product)/raised = Pow (product, power) hidden = Tanh (raised)/' \
    model.onnxtxt >edited.onnxtxt
  started edited.jsonl edited.onnxtxt --batch 4 "${data[@]}" --save edited.onnx
  sed -i "$edit" edited.onnxtxt
  kill $!
  ! wait $! || fail "the run reported success"
  one_message 'has changed since the run read it.*is saved.*edited.onnx.checkpoint'
done

# Weights whose validation loss is not finite do not reach the save. The held-out x is 2^127.
printf '\0\1\0\0\0\0\0\0%-256s\0\0\0\177\0\0\0\177\0' \
  '{"x": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
    "labels": {"dtype": "U8", "shape": [1], "data_offsets": [8, 9]}}' >huge.safetensors
echo '<ir_version: 10, opset_import: ["" : 18]>
  line (float[batch, 2] x) => (float[batch, 1] y) <float[2, 1] w = {0, 0}> { y = MatMul (x, w) }' >line.onnxtxt
run 1 1 train line.onnxtxt --batch 5 --loss mse "${data[@]}" --eval-data huge.safetensors --save line.safetensors
one_message 'step 1: the validation loss is no longer finite'
[[ ! -e line.safetensors ]] || fail "the weights were saved"

# An infinite target gives a finite gradient, which must not reach the weights that are kept.
printf '\0\1\0\0\0\0\0\0%-256s\0\0\200\77\0\0\200\77\0\0\200\77\0\0\200\177' \
  '{"x": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
    "t": {"dtype": "F32", "shape": [2, 1], "data_offsets": [8, 16]}}' >endless.safetensors
echo '<ir_version: 10, opset_import: ["" : 18]>
  error (float[batch, 1] x, float[batch, 1] t) => (float loss) <float[1, 2] w = {0, 0}> {
    y = MatMul (x, w) d = Sub (y, t) a = Abs (d) loss = ReduceMean <keepdims = 0> (a) }' >error.onnxtxt
error=(train error.onnxtxt --batch 1 --loss model --data endless.safetensors --no-shuffle)
run 0 1 "${error[@]}" --steps 1 --save one_step.safetensors
run 1 1 "${error[@]}" --save kept.safetensors
one_message "step 2: the loss is not finite. Row 1 of the data's 't' holds inf.*kept.safetensors.checkpoint"
run 0 1 "${error[@]}" --steps 1 --checkpoint kept.safetensors.checkpoint --resume --save kept.safetensors
cmp one_step.safetensors kept.safetensors

# Processes that cannot find each other refuse to work alone. A batch script is one process.
WORLD_SIZE=2 RANK=0 refused 'torchrun.*mpirun -np 2' "${train[@]}"
SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 refused 'srun.*mpirun -np 4' bench "${job[@]}"
PMI_SIZE=3 refused 'mpirun -np 3' eval "${job[@]}" "${data[@]}"
WORLD_SIZE=2 RANK=0 run 0 1 "${plan[@]}"
WORLD_SIZE=1 RANK=0 SLURM_NTASKS=4 SLURM_PROCID=0 run 0 1 "${train[@]}"
WORLD_SIZE=2 RANK=0 run 0 2 "${train[@]}"
