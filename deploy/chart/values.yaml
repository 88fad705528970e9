image:
  repository: localhost/apiserver-lb
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The cluster's existing endpoint, whose connections then go straight to the apiservers: HOST[:PORT], a list of those,
# or auto for the one in kube-public/cluster-info.
intercept: ""
# Apiservers to start from, as HOST[:PORT]. Empty means those that the cluster lists at install time.
backends: []
# Addresses to serve, as ADDR:PORT. Empty means port 6443 of loopback.
vips: []
# auto, ebpf or proxy.
dataplane: auto
# Where /healthz, /readyz and /metrics are served. Use 0.0.0.0:6480 to scrape them from elsewhere.
healthAddress: 127.0.0.1:6480
# Any other flags of `apiserver-lb run`, such as --dead-after=300ms.
extraArgs: []

# One LAN address for clients off the cluster, held by one control-plane node at a time.
floatingVip:
  # ADDR:PORT.
  address: ""
  # masquerade or local.
  forward: masquerade

calico:
  # auto, always or never. `never` also removes every right to ConfigMaps.
  configMap: auto
  # Where agents may write it: tigera-operator under the Tigera operator.
  namespace: kube-system

# Changing either of these limits the agents to some nodes. They then leave Calico's ConfigMap alone, because it would
# send the other nodes to a VIP that nothing serves.
nodeSelector: {}
tolerations:
  - operator: Exists

resources:
  requests:
    cpu: 25m
    memory: 32M

# Paths on the node.
host:
  # Empty means the root of the cgroup2 hierarchy under /sys/fs/cgroup.
  cgroup: ""
  pinDir: /sys/fs/bpf/apiserver-lb
  stateDir: /var/lib/apiserver-lb
