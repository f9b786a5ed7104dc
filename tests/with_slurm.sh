#!/bin/bash
# Runs a command beside a one-node SLURM of its own: tests/with_slurm.sh COMMAND...
# Needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2. SLURM runs without authentication, so it gets
# network, hostname and process namespaces of its own, and everything in them ends with the command.
set -euo pipefail
if [[ -z ${INSIDE_NAMESPACES:-} ]]; then
    INSIDE_NAMESPACES=1 exec unshare --net --uts --pid --fork --kill-child --mount-proc "$0" "$@"
fi
hostname localhost
ip link set lo up
# Name look-ups fail on a host that has only loopback addresses.
ip link add end0 type veth peer name end1
ip address add 192.0.2.1/24 dev end0
ip link set end0 up
ip link set end1 up

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export SLURM_CONF=$folder/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes=localhost Default=YES State=UP
CONF
slurmctld -D > "$folder/log" 2>&1 &
slurmd -D >> "$folder/log" 2>&1 &
for _ in $(seq 120); do
    if [[ $(sinfo --noheader --format=%t 2> /dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 0.5
done
cat "$folder/log" >&2
exit 1
