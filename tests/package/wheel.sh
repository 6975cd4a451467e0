#!/usr/bin/env bash
# Tries a wheel as a newcomer would: in a fresh virtual environment, outside the checkout, with no
# compiler or MPI on PATH. It needs PyPI and the Hugging Face hub.
# usage: wheel.sh WHEEL
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
wheel=$(readlink -f -- "${1:?usage: wheel.sh WHEEL}")
scratch=$(readlink -f "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" && python3 -m venv venv || exit 2
source "$root/tests/package/checks.sh"

model=HuggingFaceTB/SmolLM2-135M-Instruct
mkdir tools && ln -s "$(command -v env)" tools
user() { timeout 1200 env -u PYTHONPATH -u LD_LIBRARY_PATH PATH="$scratch/venv/bin:$scratch/tools" "$@"; }
# The value of a Python expression, which must be true.
holds() { user python -c "import sys; $1; sys.exit(not ($2))"; }

installs() { user pip install --quiet --no-compile --only-binary :all: "$wheel" tensorboard; }

keeps_mpirun_off_the_path() { [[ -x venv/bin/partita && ! -e venv/bin/mpirun ]]; }

offers_the_same_commands_both_ways() {
  user partita --help >one && user python -m partita --help >other && cmp one other &&
    grep -w prepare one && grep -w convert one && grep -w train one
}

finds_nvidias_libraries_in_pytorchs_wheels() {
  local library folders
  library=$(echo venv/lib/*/site-packages/partita/_runtime/lib/libpartita_cuda.so)
  [[ -e $library ]] || return 0
  folders=$(user python -c 'import partita._program as p; print(p.program_environment()["LD_LIBRARY_PATH"])')
  LD_LIBRARY_PATH=$folders ldd -r "$library" >needs && cat needs && ! grep -E 'not found|undefined' needs &&
    ! grep -E 'lib(cu|nccl|nvrtc)' needs | grep -v /site-packages/nvidia/
}

tunes_a_model_of_the_hub_on_two_ranks() {
  user partita prepare "$root/examples/chat/chats.jsonl" --model $model --seq 256 -o train.safetensors &&
    user partita train $model --data train.safetensors --batch 2 --steps 3 --ranks 2 \
      --tensorboard tuned/logs --metrics metrics.jsonl --save tuned/ 2>&1 | tee train.log &&
    grep 'Plan for 2 devices' train.log
}

leaves_a_folder_that_transformers_opens() {
  holds "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T
old, new = (M.from_pretrained(name).float().model.norm.weight for name in ('$model', 'tuned'))" \
    "T.from_pretrained('tuned').chat_template and 0 < (old - new).abs().max() < 1e-3"
}

leaves_events_that_tensorboard_reads() {
  holds "import json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator('tuned/logs').Reload().Scalars('loss')
lines = [json.loads(line) for line in open('metrics.jsonl')]" \
    "len(events) == 3 and all(e.step == l['step'] and abs(e.value - l['loss']) < 1e-5 for e, l in zip(events, lines))"
}

plans_from_python() {
  holds "import partita; plan = partita.plan('$model', batch=64, seq=512, cluster='h100', devices=2)" \
    "plan['fits'] and plan['devices'] == 2"
}

leaves_the_name_partita_alone_when_installed_from_source() {
  user pip install --quiet --no-deps --target source "$root/python" && [[ ! -e source/bin ]]
}

check installs
check keeps_mpirun_off_the_path
check offers_the_same_commands_both_ways
check finds_nvidias_libraries_in_pytorchs_wheels
check tunes_a_model_of_the_hub_on_two_ranks
check leaves_a_folder_that_transformers_opens
check leaves_events_that_tensorboard_reads
check plans_from_python
check leaves_the_name_partita_alone_when_installed_from_source
finish
