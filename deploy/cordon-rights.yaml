# What --drain-on-cordon needs in a static pod or a unit. The chart has rights of its own.
# RBAC cannot limit a create to one name, so the Service that holds the drains is made here. The chart can take it over.
apiVersion: v1
kind: Service
metadata:
  name: apiserver-lb
  namespace: kube-system
  labels: {app.kubernetes.io/managed-by: Helm}
  annotations: {meta.helm.sh/release-name: apiserver-lb, meta.helm.sh/release-namespace: kube-system}
spec:
  clusterIP: None
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: apiserver-lb-nodes-cordon
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [apiserver-lb]
    verbs: [patch]
---
# Name the control-plane nodes with `kubectl set subject`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: apiserver-lb-nodes-cordon
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: apiserver-lb-nodes-cordon
