#!/usr/bin/env bash
# What a model and its data mean to each other, from the command line.
source tests/cli/common.sh

# usage: write_rows IDS LABELS   Two rows of four bytes each.
write_rows() {
  printf '\0\1\0\0\0\0\0\0%-256s' '{"input_ids": {"dtype": "I8", "shape": [2, 4], "data_offsets": [0, 8]},
    "labels": {"dtype": "I8", "shape": [2, 4], "data_offsets": [8, 16]}}'
  printf '%s' "$1$2" | tr _ '\234'
}
write_rows abcdefgh abcd_fgh >repeated.safetensors
write_rows abcdefgh bcd_fgh_ >shifted.safetensors
write_rows abcdefgh ________ >ignored.safetensors
mkdir lm
echo '{"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 2}' >lm/config.json
lm=(lm --batch 2 --device cpu --json)

# Labels as transformers has them.
run 0 1 eval "${lm[@]}" --data shifted.safetensors
right=$(number loss)
run 0 2 train "${lm[@]}" --data repeated.safetensors --eval-data repeated.safetensors --lr 0 --dropout 0
near "$(number loss)" "$right"
near "$(number eval_loss)" "$right"
lines 2 'they are shifted' err
run 0 1 eval "${lm[@]}" --data repeated.safetensors --labels keep
holds "$(number count) == 7"
run 2 1 train "${lm[@]}" --data shifted.safetensors --eval-data ignored.safetensors
one_message 'ignored.safetensors: every target .* is -100'

# Text, and a tokenizer.
seq 9 >text.txt
echo '{}' >lm/tokenizer.json
run 2 1 check "${lm[@]}" --seq 4 --data text.txt
one_message 'lm/tokenizer.json.*partita prepare'
run 0 1 eval "${lm[@]}" --seq 4 --data text.txt --token-type uint8

# A loss that shifts its labels takes a token file's as they are. Its logits are 0 but for the
# token after each, which has 1.
cat >own.onnxtxt <<'END'
<ir_version: 10, opset_import: ["" : 18]>
own (int64[1, 3] input_ids, int64[1, 3] labels) => (float loss)
<float[3, 3] table = {0, 1, 0, 0, 0, 1, 1, 0, 0}, int64[4] pads = {0, 0, 0, 1}, int64 none = {-100},
 int64[1] one = {1}, int64[1] end = {4}>
{
  logits = Gather (table, input_ids)
  scores = Transpose <perm = [0, 2, 1]> (logits)
  padded = Pad (labels, pads, none)
  targets = Slice (padded, one, end, one)
  loss = SoftmaxCrossEntropyLoss <ignore_index = -100> (scores, targets)
}
END
printf '\0\1\2\0' >cycle.bin
run 0 1 eval own.onnxtxt --loss model --data cycle.bin --token-type uint8 --device cpu --json
near "$(number loss)" '(log(2 + exp(1)) - 1)'

# One that rolls them might mean either.
sed -e 's/padded = Pad .*/first, rest = Split <axis = 1> (labels, parts)/' -e 's/int64.1. end = {4}/int64[2] parts = {1, 2}/' \
  -e 's/targets = Slice .*/targets = Concat <axis = 1> (rest, first)/' own.onnxtxt >rolled.onnxtxt
rolled=(eval rolled.onnxtxt --loss model --data cycle.bin --token-type uint8 --device cpu --json)
run 2 1 "${rolled[@]}"
one_message 'moves its labels.*--labels keep'
run 0 1 "${rolled[@]}" --labels keep
near "$(number loss)" '(log(2 + exp(1)) - 1)'

# The Hub keeps graphs in a folder below their tokenizer.
mkdir lm/onnx && cp own.onnxtxt lm/onnx
run 2 1 eval lm/onnx/own.onnxtxt --loss model --data text.txt --device cpu
one_message 'tokenizer.json.*partita prepare'

# A layer with a BatchNorm folded into it.
cat >folded.onnxtxt <<'END'
<ir_version: 10, opset_import: ["" : 18]>
folded (float[batch, 2, 1] x) => (float[batch, 2, 1] y) <float[2, 2, 1] "onnx::Conv_3" = {1, 2, 3, 4}>
{ y = Conv (x, "onnx::Conv_3") }
END
folded=(folded.onnxtxt --batch 4 --device cpu "${data[@]}")
run 2 1 train "${folded[@]}"
one_message 'BatchNorm was folded.*--as-exported'
run 0 1 train "${folded[@]}" --as-exported --class-axis 1
run 0 1 eval "${folded[@]}"
