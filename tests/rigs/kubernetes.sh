# A one-node Kubernetes, from the programs in $TOOLS and the images in $IMAGES.
# Started only by cluster.py, in namespaces of its own.
[ $$ = 1 ]
exec 3>&1 >&2
PATH=$TOOLS:$PATH
export KUBECONFIG=$PWD/admin.conf

ip link add node0 type bridge
ip addr add 10.99.0.1/24 dev node0
ip addr add 10.96.0.1/32 dev node0 # the address of the API server's Service, for which there is no proxy
ip link set node0 up
mount --make-rshared /
for folder in /run /var/log /var/lib; do mount -t tmpfs tmpfs $folder; done
# The kubelet would change these for the whole machine, so it is shown the values that it wants.
for folder in vm kernel; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

wait_for() {
    for _ in $(seq 600); do "$@" && return; sleep 0.3; done
    false
}

mkdir cni
cat >cni/rig.conflist <<END
{"cniVersion": "0.4.0", "name": "rig", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.98.0.0/24"}}]}
END
cat >containerd.toml <<END
version = 2
root = "/var/lib/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/rig/pause:1"
restrict_oom_score_adj = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni"}
END
containerd --config containerd.toml >containerd.log 2>&1 3>&- &
(wait_for test -S /run/containerd/containerd.sock && ctr --namespace k8s.io images import "$IMAGES") &
importing=$!

openssl genrsa -out accounts.key 2048
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts:task-agent"]}]
END
etcd --data-dir /var/lib/etcd >etcd.log 2>&1 3>&- &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --watch-cache=false --cert-dir=certs --advertise-address=10.99.0.1 \
    --secure-port=443 --service-cluster-ip-range=10.96.0.0/24 --token-auth-file=tokens.csv --authorization-mode=RBAC \
    --service-account-issuer=rig --service-account-key-file=accounts.key \
    --service-account-signing-key-file=accounts.key --kubelet-preferred-address-types=InternalIP \
    --audit-policy-file=audit.yaml --audit-log-path=audit.jsonl >apiserver.log 2>&1 3>&- &
cat >admin.conf <<END
apiVersion: v1
kind: Config
current-context: rig
contexts: [{name: rig, context: {cluster: rig, user: rig}}]
clusters: [{name: rig, cluster: {server: "https://10.99.0.1", certificate-authority: $PWD/certs/apiserver.crt}}]
users: [{name: rig, user: {token: "$token"}}]
END
wait_for kubectl get --raw /readyz
kube-controller-manager --kubeconfig=admin.conf --leader-elect=false --service-account-private-key-file=accounts.key \
    --root-ca-file=certs/apiserver.crt --flex-volume-plugin-dir="$PWD/flex" >controller.log 2>&1 3>&- &
kube-scheduler --kubeconfig=admin.conf --leader-elect=false >scheduler.log 2>&1 3>&- &

cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: $PWD/flex
oomScoreAdj: 0
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
nodeStatusUpdateFrequency: 2s
maxPods: 250
authorization: {mode: AlwaysAllow}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
END
wait $importing
# Without cgroupsPerQOS, the code that resizes pods in place now and then crashes the kubelet.
kubelet --feature-gates=InPlacePodVerticalScaling=false \
    --config=kubelet.yaml --kubeconfig=admin.conf --hostname-override=node1 --node-ip=10.99.0.1 \
    --root-dir="$PWD/kubelet" >kubelet.log 2>&1 3>&- &
kubectl wait --for=create node/node1 --timeout=120s
kubectl wait --for=condition=Ready node/node1 --timeout=120s
kubectl patch node node1 --subresource=status --type=json \
    --patch '[{"op": "add", "path": "/status/capacity/nvidia.com~1gpu", "value": "2"}]'
echo ready >&3
read -r _
