#!/usr/bin/env bash
# Runs a command on the first of two hosts, whose ends of one link are named `first` and `second`. The
# hosts are network namespaces, which vanish with their processes, and the machine's own network is
# left alone. The command finds two programs in $TMPDIR:
#   enter HOST COMMAND    runs a command on the second host, as ssh would
#   mpirun ARGUMENT...    starts a rank on each host, over TCP
# usage: hosts.sh COMMAND...
set -euo pipefail

if [[ $1 != --as-first-host ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  # When the first process of a PID namespace ends, the kernel ends all the others.
  TMPDIR=$work unshare --map-root-user --net --uts --pid --mount-proc --fork --kill-child \
    bash "${BASH_SOURCE[0]}" --as-first-host "$@"
  exit
fi

unshare --net --uts sleep infinity &
second=$!
until [[ $(<"/proc/$second/comm") == sleep ]]; do sleep 0.05; done

cat >"$TMPDIR/enter" <<END
#!/bin/sh
shift
exec nsenter --target $second --net --uts sh -c "\$*"
END
cat >"$TMPDIR/mpirun" <<'END'
#!/bin/sh
exec mpirun --hostfile "$TMPDIR/hostfile" --prtemca plm_ssh_agent "$TMPDIR/enter" \
  --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include 10.77.0.0/24 "$@"
END
chmod +x "$TMPDIR/enter" "$TMPDIR/mpirun"

set_up() { echo "hostname $1 && ip address add $2/24 dev $1 && ip link set $1 up && ip link set lo up"; }
ip link add first type veth peer name second netns "$second"
sh -c "$(set_up first 10.77.0.1)"
"$TMPDIR/enter" second "$(set_up second 10.77.0.2)"
printf '%s slots=1\n' 10.77.0.1 10.77.0.2 >"$TMPDIR/hostfile"

"${@:2}"
