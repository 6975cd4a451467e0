#!/usr/bin/env bash
# A run file gives what flags would.
source tests/cli/common.sh

cp data.safetensors part-1.safetensors
cp data.safetensors part-2.safetensors
# The model may follow a list.
run 0 1 train --batch 4 --device cpu --steps 10 --lr 0.05 --betas 0.5,0.75 --no-shuffle \
  --no-decay w1 --no-decay w2 --without fusion,overlap --strategy grid:dp=1,tp=1 \
  --save flags.safetensors --data part-1.safetensors part-2.safetensors model.onnxtxt

cat >run.toml <<'END'
# One file for all commands.
model = "model.onnxtxt"
batch = 4
device = 'CPU'
lr = 5e-2  # Only train has a rate.
betas = [0.5, 0.75]
no_decay = [
  "w1",  # A comment, with a ] and a ".
  "w2",
]  # The end.
without = ["fusion", "overlap"]
strategy = "grid:dp=1,tp=1"
data = "data.safetensors"

[train]
data = "part-*.safetensors"
steps = 1_0
shuffle = false
resume = false
save = "~/file#1.safetensors"

[eval]
weights = "file#1.safetensors"
json = true

[plan]
devices = 1
output = "plan.textproto"
END
export HOME=$PWD
run 0 1 train --config run.toml
cmp flags.safetensors 'file#1.safetensors'
run 0 1 eval --config run.toml
holds "$(number rows) == 5"
for command in inspect plan bench check; do run 0 1 $command --config run.toml; done
[[ -s plan.textproto ]] || fail "there is no plan"

# As Windows saves it.
{ printf '\xef\xbb\xbf' && sed 's/$/\r/; s/shuffle = false/no-shuffle = true/' run.toml; } >windows.toml
run 0 1 train --config windows.toml --save windows.safetensors
cmp flags.safetensors windows.safetensors

# The command line wins: over a value, over a whole list, and over a setting that it excludes.
run 0 1 train --config run.toml --steps 2 --data data.safetensors --plan plan.textproto --json
holds "$(number steps) == 2"
lines 1 '^Training on 5 rows' err
run 0 2 train --config run.toml --strategy data --steps 1

# On resuming, a key counts as given even if it holds the default.
run 0 1 train "${job[@]}" "${data[@]}" --steps 1 --clip 1 --no-decay w1 --tf32 --checkpoint kept
printf '%s\n' 'clip = 0' 'no-decay = []' 'checkpoint = "kept"' 'resume = true' 'steps = 2' >resume.toml
run 0 1 train "${job[@]}" "${data[@]}" --config resume.toml
lines 1 "^--clip is now 0, in place of the checkpoint's 1" err
lines 1 "^--no-decay is now none" err
lines 1 '^The run keeps its settings: --tf32=true --lr 0.001$' err

# No output replaces the file.
before=$(cksum run.toml)
for output in 'train --metrics' 'train --save' 'plan -o' 'eval --outputs' 'bench --trace'; do
  run 2 1 $output ./run.toml --config run.toml
  one_message 'would replace an input, --config run.toml'
done
[[ $(cksum run.toml) == "$before" ]] || fail "the run file has changed"

# usage: refused REASON LINE...
refused() {
  printf '%s\n' "${@:2}" >bad.toml
  run 2 1 plan "${job[@]:0:3}" --config bad.toml
  one_message "$1"
}
refused "bad.toml:2: there is no setting 'wieght_decay'; did you mean weight-decay?" '' 'wieght_decay = 0'
refused "no setting 'learning_rate'; did you mean lr?" 'learning_rate = 0.1'
refused "bad.toml:2: eval has no setting 'lr'" '[eval]' 'lr = 0.1'
refused 'bad.toml:1: a section .* did you mean train?' '[trian]'
refused "bad.toml:1: lr: 'fast' is not a number" 'lr = "fast"'
refused "bad.toml:1: lr: takes one value, but has 2" 'lr = 0,1'
refused "bad.toml:1: batch: '0' is not a number from 1 to" 'batch = 0'
refused "bad.toml:1: tf32: 'maybe' is neither true nor false" 'tf32 = "maybe"'
refused "bad.toml:1: strategy: 'fast' is none of" 'strategy = "fast"'
refused 'bad.toml:2: no-decay is set already, at bad.toml:1' 'no-decay = "a"' 'no_decay = "b"'
refused "bad.toml:1: 'lr: 0.1' is neither key = value" 'lr: 0.1'
refused "bad.toml:1: 'save =' has no value" 'save = # later'
refused 'bad.toml:1: a \[ is not closed' 'freeze = ["a",' 'lr = 1'
refused 'bad.toml:1: a quote is not closed' 'save = "a'
refused 'bad.toml:1: has a curly quote' 'save = “a”'
refused 'bad.toml:1: .*no-break space' $'save =\xc2\xa0"a"'
refused 'bad.toml:1: .*single quotes' 'save = "runs\q"'
refused 'bad.toml:1: a run file cannot name another' 'config = "run.toml"'
refused 'bad.toml:1: stages excludes --plan' 'stages = 1' 'plan = "plan.textproto"'
refused "--freeze 'w3' matches no .*(bad.toml:1 sets freeze)" 'freeze = "w3"'

printf '\xff\xfel\0r\0' >wide.toml
run 2 1 plan --config wide.toml
one_message 'wide.toml: is not text in UTF-8'
mkdir elsewhere
cp model.onnxtxt elsewhere/other.onnxtxt
echo 'model = "other.onnxtxt"' >elsewhere/run.toml
run 2 1 plan --config elsewhere/run.toml
one_message 'elsewhere/run.toml:1 sets model, and its paths start from the working folder'
run 2 1 train --config resume.toml
one_message 'model is required'
