# Made from the chart by `cargo xtask manifest`. Fill in --backend, as docs/helm.md shows.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: apiserver-lb
  namespace: kube-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: apiserver-lb-control-plane
  namespace: kube-system
---
# For those who run `lbctl --cluster`. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apiserver-lb-operator
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [apiserver-lb]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apiserver-lb-calico
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubernetes-services-endpoint]
    verbs: [get, list, watch]
  - apiGroups: ["operator.tigera.io"]
    resources: [installations]
    resourceNames: [default]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apiserver-lb-calico
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: apiserver-lb-calico
subjects:
  - kind: ServiceAccount
    name: apiserver-lb-control-plane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-discovery
  namespace: "default"
rules:
  - apiGroups: ["discovery.k8s.io"]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [kubernetes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-read-drains
  namespace: "kube-system"
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: [apiserver-lb]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-cluster-info
  namespace: "kube-public"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-write-drains
  namespace: "kube-system"
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: [apiserver-lb]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-calico
  namespace: "kube-system"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubernetes-services-endpoint]
    verbs: [update]
  - apiGroups: [""]
    resources: [configmaps, events]
    verbs: [create]
  - apiGroups: ["apps"]
    resources: [daemonsets, deployments]
    resourceNames: [calico-node, calico-typha, calico-kube-controllers]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-discovery
  namespace: "default"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-discovery
subjects:
  - kind: ServiceAccount
    name: apiserver-lb
    namespace: kube-system
  - kind: ServiceAccount
    name: apiserver-lb-control-plane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-read-drains
  namespace: "kube-system"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-read-drains
subjects:
  - kind: ServiceAccount
    name: apiserver-lb
    namespace: kube-system
  - kind: ServiceAccount
    name: apiserver-lb-control-plane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-cluster-info
  namespace: "kube-public"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-cluster-info
subjects:
  - kind: ServiceAccount
    name: apiserver-lb
    namespace: kube-system
  - kind: ServiceAccount
    name: apiserver-lb-control-plane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-write-drains
  namespace: "kube-system"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-write-drains
subjects:
  - kind: ServiceAccount
    name: apiserver-lb-control-plane
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-calico
  namespace: "kube-system"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-calico
subjects:
  - kind: ServiceAccount
    name: apiserver-lb-control-plane
    namespace: kube-system
---
# Its annotations hold the drains for the whole cluster. It has no address and no endpoints.
apiVersion: v1
kind: Service
metadata:
  name: apiserver-lb
  namespace: kube-system
spec:
  clusterIP: None
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: apiserver-lb
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: apiserver-lb
      app.kubernetes.io/instance: apiserver-lb
  # No surge: a node's second agent waits for the first to stop, and so would never become ready.
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: apiserver-lb
        app.kubernetes.io/name: apiserver-lb
    spec:
      serviceAccountName: apiserver-lb
      priorityClassName: "system-node-critical"
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: DoesNotExist
      containers:
        - name: apiserver-lb
          image: "localhost/apiserver-lb:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - "--backend=<apiservers>"
            - "--intercept=auto"
            - --dataplane=auto
            - --calico-configmap=never
            - "--health-addr=127.0.0.1:6480"
          # The first is a variable so that lbctl in the container finds the pins too.
          # By the second, the readiness probe knows this pod's agent from another on the node.
          env:
            - name: APISERVER_LB_PIN_DIR
              value: /host/bpf/apiserver-lb
            - name: APISERVER_LB_INSTANCE
              value: "apiserver-lb"
          resources:
            requests:
              cpu: 25m
              memory: 32M
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, NET_BIND_SERVICE, NET_RAW, PERFMON]
            seLinuxOptions:
              type: spc_t
          livenessProbe:
            httpGet: {host: "127.0.0.1", port: 6480, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: 6480, path: /readyz/apiserver-lb}
            periodSeconds: 5
            timeoutSeconds: 5
          # AppArmor denies a container writes under /sys/fs/bpf, and its own /sys/fs/cgroup may not be the host's.
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf/apiserver-lb}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: state, mountPath: /var/lib/apiserver-lb}
      volumes:
        - name: bpffs
          hostPath: {path: "/sys/fs/bpf/apiserver-lb", type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: "/sys/fs/cgroup", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/apiserver-lb", type: DirectoryOrCreate}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: apiserver-lb-control-plane
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: apiserver-lb
      app.kubernetes.io/instance: apiserver-lb-control-plane
  # No surge: a node's second agent waits for the first to stop, and so would never become ready.
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: apiserver-lb-control-plane
        app.kubernetes.io/name: apiserver-lb
    spec:
      serviceAccountName: apiserver-lb-control-plane
      priorityClassName: "system-node-critical"
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: Exists
      containers:
        - name: apiserver-lb
          image: "localhost/apiserver-lb:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - "--backend=<apiservers>"
            - "--intercept=auto"
            - --dataplane=auto
            - --calico-configmap=auto
            - "--health-addr=127.0.0.1:6480"
          # The first is a variable so that lbctl in the container finds the pins too.
          # By the second, the readiness probe knows this pod's agent from another on the node.
          env:
            - name: APISERVER_LB_PIN_DIR
              value: /host/bpf/apiserver-lb
            - name: APISERVER_LB_INSTANCE
              value: "apiserver-lb-control-plane"
          resources:
            requests:
              cpu: 25m
              memory: 32M
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, NET_BIND_SERVICE, NET_RAW, PERFMON]
            seLinuxOptions:
              type: spc_t
          livenessProbe:
            httpGet: {host: "127.0.0.1", port: 6480, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: 6480, path: /readyz/apiserver-lb-control-plane}
            periodSeconds: 5
            timeoutSeconds: 5
          # AppArmor denies a container writes under /sys/fs/bpf, and its own /sys/fs/cgroup may not be the host's.
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf/apiserver-lb}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: state, mountPath: /var/lib/apiserver-lb}
      volumes:
        - name: bpffs
          hostPath: {path: "/sys/fs/bpf/apiserver-lb", type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: "/sys/fs/cgroup", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/apiserver-lb", type: DirectoryOrCreate}
