# What a static pod or a unit needs beyond kubelet's own rights. The chart has rights of its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-nodes
  namespace: default
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-nodes
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-nodes
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
---
# The rest is for the floating VIP. RBAC cannot limit a create to one name, so its Lease is made here.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: apiserver-lb-floating-vip
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: apiserver-lb-nodes
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [apiserver-lb-floating-vip]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: apiserver-lb-nodes
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: apiserver-lb-nodes
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: apiserver-lb:floating-vip
---
# NodeRestriction lets a node write no Lease but its own, so nodes act as a user who has only the right above.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apiserver-lb-nodes
rules:
  - apiGroups: [""]
    resources: [users]
    resourceNames: ["apiserver-lb:floating-vip"]
    verbs: [impersonate]
---
# Workers must write nothing, and no group holds just the control-plane nodes. Name them with `kubectl set subject`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apiserver-lb-nodes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: apiserver-lb-nodes
