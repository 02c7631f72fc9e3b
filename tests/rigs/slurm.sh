# A Slurm controller and one node with two make-believe GPUs. Started only by cluster.py, in namespaces of its own.
[ $$ = 1 ]
export SLURM_CONF=$PWD/slurm.conf
mkdir state spool unshared
mount -t tmpfs tmpfs unshared # the agent's machine and the node each see their own
ip addr add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, Slurm's getaddrinfo() fails
mknod gpu0 c 1 3
mknod gpu1 c 1 3
echo "Name=gpu File=$PWD/gpu[0-1]" >gres.conf
cat >slurm.conf <<END
ClusterName=rig
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.sock
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
DefMemPerCPU=100
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 CPUs=8 RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=n1 Default=YES State=UP
PartitionName=urgent Nodes=n1 PriorityTier=2 State=UP
END

wait_for() {
    for _ in $(seq 600); do "$@" >&2 && return; sleep 0.1; done
    false
}
idle() { [ "$(sinfo --noheader --partition=main --format=%T)" = idle ]; }

mungekey --create --keyfile="$PWD/munge.key"
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge.sock" --pid-file="$PWD/munge.pid" \
    --seed-file="$PWD/munge.seed" >munge.log 2>&1 &
wait_for test -S munge.sock
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D -N n1 >slurmd.log 2>&1 &
wait_for idle
echo ready
read -r _
