image:
  repository: localhost/apiserver-lb
  # Empty means the chart's appVersion.
  tag: ""
  # With a digest, such as sha256:…, the tag is only a label.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The cluster's existing endpoint, whose connections then go straight to the apiservers. auto is whatever each node's
# kubelet and kube-proxy dial. Otherwise give HOST[:PORT], a list of those, or off.
intercept: auto
# auto or off: whether the clients of the `kubernetes` Service get failover and drains too.
pods: auto
# Cordoning a control-plane node drains its apiserver, and uncordoning it undoes that and rebalances.
drainOnCordon: false
# Apiservers to start from, as HOST[:PORT]. Empty means those that the cluster lists at install time or, where Helm
# cannot ask, as under Argo CD, the `kubernetes` Service.
backends: []
# Addresses to serve, as ADDR:PORT. Empty means port 6443 of loopback.
vips: []
# auto, ebpf or proxy.
dataplane: auto
# Where /healthz, /readyz and /metrics are served. Use 0.0.0.0:6480 to scrape them from elsewhere.
healthAddress: 127.0.0.1:6480
# Any other flags of `apiserver-lb run`, such as --dead-after=300ms.
extraArgs: []
extraEnv: []

# One address for clients off the cluster, which the control-plane nodes share.
floatingVip:
  # ADDR:PORT, or a list with one of each family.
  address: ""
  # auto, local or masquerade. Only masquerade passes around the holder's firewall.
  forward: auto
  # l2, bgp or route.
  announce: l2
  # The kernel table for `route`.
  routeTable: 198
  bgp:
    # The nodes' AS number.
    asn: ""
    # Each has an address and an asn, and may have a passwordKey, a source and multihop: true.
    peers: []
    # The Secret, in the release's namespace, that has each passwordKey.
    passwordSecret: ""
    # Each node's name, with its own asn, routerId or peers. If any is named, exactly those announce the address.
    nodes: {}

calico:
  # auto, always or never. Only the agents of control-plane nodes may write it, and with `never` none may.
  configMap: auto
  # Where they may write it: tigera-operator under the Tigera operator.
  namespace: kube-system

# Objects for the Prometheus operator and for Grafana. The labels are those by which yours select them.
monitoring:
  # This needs a healthAddress that Prometheus can reach, such as 0.0.0.0:6480.
  podMonitor: {enabled: false, labels: {}, interval: 30s}
  prometheusRule: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Changing either of these, or requiring a node affinity, limits the agents to some nodes. They then leave Calico's ConfigMap
# alone, because it would send the other nodes to a VIP that nothing serves.
nodeSelector: {}
tolerations:
  - operator: Exists
affinity: {}

# The objects are named after the release. As a dependency, the chart adds its own name.
nameOverride: ""
fullnameOverride: ""
# For the agents' DaemonSets and their pods.
commonLabels: {}
podLabels: {}
podAnnotations: {}
priorityClassName: system-node-critical
# There is no surge, since a node's second agent waits for the first. Control-plane nodes always go one at a time.
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}

resources:
  requests:
    cpu: 25m
    memory: 32M

# It must allow bpf(2) to a container that has the capability BPF, as the default of a current runtime does.
seccompProfile:
  type: RuntimeDefault

# Paths on the node.
host:
  # Empty means the root of the cgroup2 hierarchy under /sys/fs/cgroup.
  cgroup: ""
  pinDir: /sys/fs/bpf/apiserver-lb
  stateDir: /var/lib/apiserver-lb
