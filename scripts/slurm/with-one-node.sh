#!/usr/bin/env bash
# with-one-node.sh COMMAND...
#
# Starts a Slurm of one node on the loopback interface, runs COMMAND against it, and stops it again.
# Its settings, key and state lie in a temporary folder. Debian's packages are installed if they are absent.
set -euo pipefail
: "${1:?usage: with-one-node.sh COMMAND...}"
export PATH=$PATH:/usr/sbin

if ! type slurmctld slurmd sbatch munged >/dev/null 2>&1; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends slurmctld slurmd slurm-client munge >&2
fi

state=$(mktemp -d)
stop() {
    scancel --user="$(id -un)" 2>/dev/null || true
    # shellcheck disable=SC2046
    kill $(jobs -p) 2>/dev/null || true
    wait
    rm -rf "$state"
}
export SLURM_CONF=$state/slurm.conf
trap stop EXIT

# munged wants its socket where anyone can reach it, and its key where nobody can.
chmod 755 "$state"
mkdir -m 700 "$state"/{keys,controller,node}
(umask 077 && head -c 128 /dev/urandom >"$state/keys/munge")
port=$((20000 + $$ % 5000 * 2))
cat >"$SLURM_CONF" <<EOF
ClusterName=one-node
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=all Nodes=localhost Default=YES
EOF

wait_for() {
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.1
    done
    echo "$0: Slurm did not start:" >&2
    tail -n 20 "$state"/*.log >&2
    exit 3
}
is_idle() { [ "$(timeout 2 sinfo --noheader --format=%T 2>/dev/null)" = idle ]; }

munged --foreground --socket="$state/munge.socket" --key-file="$state/keys/munge" \
    --pid-file="$state/munge.pid" --seed-file="$state/keys/seed" >"$state/munge.log" 2>&1 &
wait_for test -S "$state/munge.socket"
slurmctld -D >"$state/controller.log" 2>&1 &
slurmd -D -N localhost >"$state/node.log" 2>&1 &
wait_for is_idle
"$@"
