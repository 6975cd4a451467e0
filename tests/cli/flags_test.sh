#!/usr/bin/env bash
# Each flag that the other scripts leave out, with a value that would differ without it.
source tests/cli/common.sh

# The floats that end a safetensors file.
saved() { tail -c $((4 * $2)) "$1" | od -An -v -f | xargs; }
# usage: logged KEY VALUE...   One value for each line of metrics.jsonl.
logged() {
  local found
  mapfile -t found < <(sed "s/.*\"$1\": \([^,}]*\).*/\1/" metrics.jsonl)
  holds "${#found[@]} == $# - 1"
  for i in "${!found[@]}"; do near "${found[i]}" "(${*:i+2:1})"; done
}

# The optimizers. The loss is linear, so over all five rows each vector's gradient is (0.5, 0.4).
cat >linear.onnxtxt <<'END'
<ir_version: 10, opset_import: ["" : 18]>
linear (float[batch, width] x) => (float loss)
<float[2] a = {1, 2}, float[2] b = {3, 4}, float[2] c = {5, 6}, float k = {0}>
{
  sum = Sum (a, b, c, k)
  product = Mul (x, sum)
  loss = ReduceMean <keepdims = 0> (product)
}
END
run 0 1 inspect linear.onnxtxt --batch 3 --dim width=2 --freeze b --freeze 'c*' --unfreeze k --operators
lines 1 '^input *x: float32\[3,2\]' out
lines 1 '^Parameters: 3 trained, 4 fixed' out
lines 1 '^Mul_1: Mul (d0 d1),(d1) -> (d0 d1)' out

linear=(linear.onnxtxt "${data[@]}" --loss model --device cpu --metrics metrics.jsonl --lr 0.1)
run 0 1 train "${linear[@]}" --batch 5 --epochs 2 --optimizer sgd --momentum 0.5 --clip 0.3 \
  --weight-decay 0.2 --no-decay b --freeze c --save sgd.safetensors
logged grad_norm 'sqrt(0.82)' 'sqrt(0.82)'
read -r a _ b _ c _ < <(saved sgd.safetensors 6)
gradient='(0.5 * 0.3 / sqrt(0.82))'
velocity="($gradient + 0.2)"
after_one="(1 - 0.1 * $velocity)"
near "$a" "($after_one - 0.1 * (0.5 * $velocity + $gradient + 0.2 * $after_one))"
near "$b" "(3 - 0.1 * $gradient - 0.1 * 1.5 * $gradient)"
near "$c" 5

# Row by row, the first element's gradient is 0.5 and then 0.
run 0 1 train "${linear[@]}" --batch 1 --steps 2 --no-shuffle --optimizer adamw --betas 0.5,0.75 \
  --eps 0.25 --weight-decay 0 --save adamw.safetensors
read -r a _ < <(saved adamw.safetensors 6)
near "$a" '(1 - 0.1 * 0.5 / 0.75 - 0.1 * (0.5 * 0.5 / 1.5) / (sqrt(0.25 * 0.75 / 1.75) + 0.25))'

# Schedules, checkpoints and the saved type.
run 0 1 train "${linear[@]}" --batch 5 --steps 8 --lr-schedule linear --warmup 2 --decay-steps 6 \
  --min-lr 0.02 --checkpoint kept --checkpoint-every 3 --checkpoint-keep 3 \
  --save half.safetensors --save-dtype bf16
logged lr 0.05 0.1 0.1 0.08 0.06 0.04 0.02 0.02
[[ $(ls kept | xargs) == 'lock step-00000003 step-00000006 step-00000008' ]] || fail "wrong checkpoints"
lines 1 '"BF16"' half.safetensors
lines 0 '"F32"' half.safetensors
run 0 1 train "${linear[@]}" --batch 5 --steps 3 --lr-schedule cosine
logged lr 0.1 0.075 0.025
run 0 1 train "${linear[@]}" --batch 2 --epochs 2 --steps 9 --lr-schedule constant --threads 3
logged lr 0.1 0.1 0.1 0.1
lines 1 'each rank: CPU, 3 threads' err

# The losses. The outputs are 1, 2, 2, 4 and 4, and the labels 0, 1, 0, 0 and 1.
cat >regression.onnxtxt <<'END'
<ir_version: 10, opset_import: ["" : 18]>
regression (float[batch, 2] x) => (float[batch, 1] y) <float[2, 1] w = {1, 2}> { y = MatMul (x, w) }
END
run 0 1 eval regression.onnxtxt --batch 4 --device cpu "${data[@]}" --loss mse --json
near "$(number loss)" '(1 + 1 + 4 + 16 + 9) / 5'
run 0 1 eval "${job[@]}" "${data[@]}" --loss cross_entropy --label-smoothing 0.2 --json \
  --outputs logits.safetensors
near "$(number loss)" "$(saved logits.safetensors 10 | xargs -n 2 |
  awk '{ sum += log(exp($1) + exp($2)) - 0.8 * (NR == 2 || NR == 5 ? $2 : $1) - 0.1 * ($1 + $2) }
       END { printf "%.9f", sum / NR }')"

# Each precision is nearer to float64 than the one before it.
run 0 1 eval "${job[@]}" "${data[@]}" --precision fp64 --json
exact=$(number loss)
error=0.01
for precision in bf16 fp16 fp32; do
  run 0 1 eval "${job[@]}" "${data[@]}" --precision $precision --json
  coarser=$error
  error="sqrt(($(number loss) - $exact) ^ 2)"
  holds "0 < $error && $error < $coarser"
done
run 0 2 check "${job[@]}" --precision bf16 --json
lines 1 '^  "passed": true' out
run 1 1 check "${job[@]}" --precision bf16 --tolerance 1e-6
grep -q MISMATCH out || fail "no tensor is named"

# Random weights follow the seed, and not the plan.
random=(eval "${job[@]}" "${data[@]}" --weights random --json)
run 0 1 "${random[@]}"
seeded=$(number loss)
holds "($seeded - $exact) ^ 2 > 1e-6"
run 0 2 "${random[@]}" --strategy random:1
near "$(number loss)" "$seeded"
run 0 1 "${random[@]}" --seed 1
holds "($(number loss) - $seeded) ^ 2 > 1e-6"

# Devices, where no GPU is in sight.
CUDA_VISIBLE_DEVICES= run 0 1 train model.onnxtxt --batch 4 "${data[@]}" --device auto
lines 1 'each rank: CPU' err
CUDA_VISIBLE_DEVICES= run 2 1 train model.onnxtxt --batch 4 "${data[@]}" --device cuda
one_message '--device cuda'

# The same nine tokens in three forms, and dropout.
echo '{"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 2}' >tiny.json
printf '%s' {a..i} >tokens.txt
printf '%s\0' {a..i} >narrow.bin
printf '%s\0\0\0' {a..i} >wide.bin
tiny=(tiny.json --batch 2 --seq 4 --device cpu --json)
run 0 1 eval "${tiny[@]}" --data tokens.txt
plain=$(number loss)
run 0 1 train "${tiny[@]}" --data wide.bin --token-type uint32 --dropout 0
near "$(number loss)" "$plain"
run 0 1 train "${tiny[@]}" --data narrow.bin --token-type uint16
holds "$(number steps) == 1 && ($(number loss) - $plain) ^ 2 > 1e-8"

# Planning. Its times are predictions, so they are the same in every run.
echo '{"model_type": "gpt2", "vocab_size": 256, "n_embd": 256, "n_layer": 4, "n_head": 4}' >gpt.json
plan() { run 0 1 plan gpt.json --batch 16 --seq 1024 --precision bf16 --dropout 0 --json "$@"; }
# usage: grew KEY   The last plan's value is larger than at the call before.
grew() {
  holds "$(number "$1") > $before"
  before=$(number "$1")
}

before=0
slow='a100-40gb --network 100'
for setting in h100 a100-80gb a100-40gb "$slow" "$slow --without overlap" \
  "$slow --without overlap,fusion" "$slow --without overlap,fusion,attention-fusion"; do
  plan --devices 16 --strategy fsdp --microbatches 1 --cluster $setting
  grew step_seconds
done

# Unfused attention stores its scores, which is what `attention` recomputes.
before=0
for recompute in blocks attention none; do
  plan --cluster h100 --devices 1 --microbatches 1 --without attention-fusion --recompute $recompute
  grew peak_bytes
done
plan --cluster h100 --devices 1 --microbatches 1 --without attention-fusion --recompute auto \
  --memory-limit $((before - 1))B
holds "$(number peak_bytes) < $before"
lines 1 '"fits": true' out

before=0
for schedule in 1f1b gpipe; do
  plan --cluster h100 --devices 2 --stages 2 --microbatches 8 --interleave 1 --recompute none \
    --schedule $schedule
  lines 1 "\"schedule\": \"$schedule\"" out
  grew peak_bytes
done

plan --cluster h100 --devices 24 --strategy grid:dp=3,tp=2,pp=2,cp=2,zero=1,sp=1 --interleave 2 \
  --microbatches 2 --schedule zero-bubble --memory-limit 1MiB -o grid.textproto --report plan.html
holds "$(number stages) == 2 && $(number chunks) == 4"
lines 1 '"schedule": "zero-bubble"' out
lines 1 '"fits": false' out
lines 2 'mesh: \[3, 2, 2\]' grid.textproto
grep -q '<html' plan.html && grep -q 'h.3.mlp' plan.html || fail "the report lacks the model"

plan --cluster h100 --devices 16 --strategy auto
searched=$(number gap)
plan --cluster h100 --devices 16 --time-limit 0
holds "$(number gap) > $searched"

echo 'version: 1 pin { match: "w1" ranks: [2] } default_ranks: [0, 1]' >pins.textproto
run 0 1 plan model.onnxtxt --batch 4 --devices 3 --pins pins.textproto --explain 'Tanh*'
lines 1 '^Stage 0: rank 2,' out
lines 1 '^Tanh.*: Tanh (d0 d1) -> (d0 d1)' out

# Offloading. The model has 12 weights, and each moment of each matrix takes 256 bytes.
offloaded=(model.onnxtxt --batch 4 --cluster h100 --devices 1 --strategy data)
for what in auto:0 none:0 optimizer:1024 Optimizer,optimizer:1024; do
  run 0 1 plan "${offloaded[@]}" --offload "${what%:*}" --json
  holds "$(number host_bytes) == ${what#*:}"
done
run 2 1 plan "${offloaded[@]}" --offload none,optimizer
one_message 'auto and none go alone'
run 2 1 plan "${offloaded[@]}" --offload optimiser
one_message "'optimiser' is not one of .*optimizer"
run 0 1 bench "${job[@]}" --offload optimizer --steps 1 --profile --trace host.json
lines 1 '"args":{"name":"host"}' host.json
run 0 2 check "${job[@]}" --offload optimizer,activations
# No machine has the memory for this model's state.
echo '{"model_type": "gpt2", "n_embd": 1048576, "n_layer": 1, "n_head": 1024}' >huge.json
run 3 1 bench huge.json --batch 1 --seq 8 --device cpu --strategy data --offload optimizer
one_message 'the plan needs .* TB of host memory on .* free'
