#!/usr/bin/env bash
# Tries an archive as a user would: from another folder, in an empty environment.
# usage: run.sh ARCHIVE   with cmake, python3 and another Open MPI's mpirun on PATH, as
# ./dev package ARCHIVE --test has them.
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
archive=$(readlink -f -- "${1:?usage: run.sh ARCHIVE}")
cmake=$(command -v cmake) && python=$(command -v python3) && their_mpirun=$(command -v mpirun) ||
  { echo "cmake, python3 and mpirun must be on PATH" >&2 && exit 2; }
their_lib=$(dirname "$(dirname "$their_mpirun")")/lib
scratch=$(readlink -f "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" && mkdir unpacked && tar -C unpacked -xf "$archive" || exit 2
top=$(echo "$scratch"/unpacked/*)

cat "$root"/program/*.cc >text.txt
job=("$root/examples/demo/config.json" --seq 16 --batch 4)
train=(train "${job[@]}" --data "$scratch/text.txt" --steps 3 --device cpu --threads 1 --json)
two_ranks=(--allow-run-as-root --oversubscribe -np 2)
source "$root/tests/package/checks.sh"

# Takes settings of variables, and then a command.
bare() { timeout 600 env -i PATH="$top/bin:/usr/bin:/bin" "$@"; }

two_hosts() {
  bare PATH="$top/bin:/usr/bin:/bin:/usr/sbin:/sbin" "$root/examples/two_hosts/hosts.sh" "$@"
}

# Takes a command that trains on two ranks.
follows_one_device() {
  "$@" "${train[@]}" >two.json 2>two.log
  local status=$?
  cat two.log
  ((status == 0)) && grep -q 'Plan for 2 devices' two.log && "$python" -c '
import json, sys
one, two = (json.load(open(name))["loss"] for name in ("one.json", "two.json"))
sys.exit(None if abs(one - two) < 1e-4 else f"the loss is {two}, and {one} on one device")'
}

# Takes the folder that the ranks must load libmpi from, settings of variables, and an mpirun.
ranks_use_mpi_of() {
  local loaded
  rm -f loaded.*
  follows_one_device bare "${@:2}" "${two_ranks[@]}" \
    -x LD_DEBUG=libs -x LD_DEBUG_OUTPUT="$scratch/loaded" partita || return
  loaded=$(sed -n 's/.*calling init: \(.*\)\/libmpi\.so.*/\1/p' loaded.* | sort -u)
  [[ $loaded -ef $1 ]]
}

has_one_top_folder() { [[ -d $top ]]; }

holds_no_path_of_this_machine() {
  # The checkout's path may well be the middle of a path from where a library was built.
  ! LC_ALL=C grep -rlaP "\Q${XDG_CACHE_HOME:-$HOME/.cache}/partita\E|(?<![\w.-])\Q$root/" "$top"
}

needs_only_glibc_and_nvidias_libraries() {
  local glibc='ld-linux|lib(c|dl|m|pthread|rt|util)\.so' nvidia='lib(cu|nccl|nvrtc)'
  [[ -z $(find "$top" -xtype l -o -name 'libcu*' -o -name 'libnccl*' -o -name 'libnv*') ]] &&
    find "$top"/{bin,lib} -type f -executable -print0 | bare xargs -0 ldd >needs &&
    ! grep -F '=>' needs | grep -vF "=> $top/" | grep -vE "^\s($glibc|$nvidia)"
}

needs_the_glibc_that_the_manual_names() {
  local newest
  newest=$(grep -rahoE 'GLIBC_2\.[0-9]+' "$top"/{bin,lib} | sort -uV | tail -n 1)
  grep -F "glibc ${newest#*_} or later" "$root/docs/installing.md"
}

has_the_licences() {
  local name
  for name in cli11 eigen fmt libboost-headers libstdcxx nlohmann_json onednn openmpi ucx; do
    [[ -n $(find "$top/licenses/$name" -type f -size +0) ]] || return
  done
  for name in cudnn-frontend cutlass; do
    [[ ! -e $top/lib/libpartita_cuda.so || -s $top/licenses/$name/LICENSE.txt ]]
  done
}

plans_and_trains_alone() {
  bare partita plan "${job[@]}" --cluster h100 --devices 2 && bare partita "${train[@]}" >one.json
}

trains_on_two_ranks() { ranks_use_mpi_of "$top/lib" mpirun; }

starts_its_own_ranks() { follows_one_device bare bash -c 'partita "$@" --ranks 2' -; }

trains_through_links_with_no_variable_set() {
  ln -s "$top"/bin/{mpirun,partita} . &&
    follows_one_device timeout 600 env -i ./mpirun "${two_ranks[@]}" ./partita
}

trains_over_ucx() {
  follows_one_device bare mpirun "${two_ranks[@]}" --mca pml ucx --mca pml_ucx_tls any \
    --mca pml_ucx_devices any -x UCX_TLS=self,posix,cma \
    -x LD_DEBUG=libs -x LD_DEBUG_OUTPUT="$scratch/ucx" partita &&
    grep -F "calling init: $top/" ucx.* | grep -F libuct_cma
}

trains_under_another_mpirun() { ranks_use_mpi_of "$top/lib" HOME="$scratch" "$their_mpirun"; }

takes_the_other_mpi_from_the_library_path() {
  ranks_use_mpi_of "$their_lib" HOME="$scratch" LD_LIBRARY_PATH="$their_lib" "$their_mpirun"
}

keeps_its_own_mpi_under_its_own_mpirun() {
  ranks_use_mpi_of "$top/lib" LD_LIBRARY_PATH="$their_lib" mpirun
}

keeps_its_own_libstdcxx() {
  local system
  system=$(bare g++ -print-file-name=libstdc++.so.6) &&
    bare LD_LIBRARY_PATH="$(dirname "$system")" partita --version
}

# As after ssh, the second host's environment knows nothing of the archive.
trains_on_two_hosts() {
  printf '#!/bin/sh\nexec env -i PATH=/usr/bin:/bin "$TMPDIR/enter" "$@"\n' >agent
  chmod +x agent
  follows_one_device two_hosts mpirun "${two_ranks[@]}" --host 10.77.0.1,10.77.0.2 \
    --bind-to none --prtemca plm_ssh_agent "$scratch/agent" "$top/bin/partita"
}

trains_from_a_path_with_a_space() { trains_on_two_ranks; }

builds_the_examples_with_cmake() {
  bare "$cmake" -S "$root/examples/library" -B build -DCMAKE_PREFIX_PATH="$top" &&
    bare "$cmake" --build build --parallel 2
}

runs_the_training_example_on_two_ranks() {
  bare mpirun "${two_ranks[@]}" build/train >example.log && grep 'Plan for 2 devices' example.log
}

runs_the_operator_example() { bare build/new_operator; }

passes_the_sharded_acceptance_check() { bare "$python" -B "$accept" sharded convnet; }

check has_one_top_folder
check holds_no_path_of_this_machine
check needs_only_glibc_and_nvidias_libraries
check needs_the_glibc_that_the_manual_names
check has_the_licences
check plans_and_trains_alone
check trains_on_two_ranks
check starts_its_own_ranks
check trains_through_links_with_no_variable_set
check trains_over_ucx
check trains_under_another_mpirun
check takes_the_other_mpi_from_the_library_path
check keeps_its_own_mpi_under_its_own_mpirun
check keeps_its_own_libstdcxx
if two_hosts true; then
  check trains_on_two_hosts
else
  echo "skip  two hosts: this machine cannot make network namespaces"
fi

mv "$top" "$scratch/with space" && top="$scratch/with space"
check trains_from_a_path_with_a_space
check builds_the_examples_with_cmake
check runs_the_training_example_on_two_ranks
check runs_the_operator_example
accept=$root/../shared/accept/train.py
if [[ -e $accept ]]; then
  check passes_the_sharded_acceptance_check
else
  echo "skip  the acceptance check: there is no ../shared/accept"
fi

finish
