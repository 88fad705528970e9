apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
---
{{- $name := printf "%s-discovery" .Release.Name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: default
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # `lbctl drain --cluster` annotates this Service.
  - apiGroups: [""]
    resources: [services]
    resourceNames: [kubernetes]
    verbs: [list, watch]
---
{{ include "apiserver-lb.binding" (dict "kind" "Role" "name" $name "namespace" "default" "release" .Release) }}
{{- if has "auto" (splitList "," (include "apiserver-lb.intercept" .)) }}
{{- $name := printf "%s-cluster-info" .Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-public
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-info]
    verbs: [get]
---
{{ include "apiserver-lb.binding" (dict "kind" "Role" "name" $name "namespace" "kube-public" "release" .Release) }}
{{- end }}
{{- if ne (include "apiserver-lb.calicoMode" .) "never" }}
{{- $name := printf "%s-calico" .Release.Name }}
---
# Which namespace has the ConfigMap depends on how Calico is installed.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubernetes-services-endpoint]
    verbs: [get, list, watch]
  - apiGroups: [operator.tigera.io]
    resources: [installations]
    resourceNames: [default]
    verbs: [get]
---
{{ include "apiserver-lb.binding" (dict "kind" "ClusterRole" "name" $name "release" .Release) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Values.calico.namespace }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubernetes-services-endpoint]
    verbs: [update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [""]
    resources: [configmaps, events]
    verbs: [create]
  - apiGroups: [apps]
    resources: [daemonsets, deployments]
    resourceNames: [calico-node, calico-typha, calico-kube-controllers]
    verbs: [get]
---
{{ include "apiserver-lb.binding" (dict "kind" "Role" "name" $name "namespace" .Values.calico.namespace "release" .Release) }}
{{- end }}
{{- if eq (include "apiserver-lb.announce" .) "l2" }}
{{- $name := printf "%s-lease" $.Release.Name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [apiserver-lb-floating-vip]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
{{ include "apiserver-lb.binding" (dict "kind" "Role" "name" $name "namespace" "kube-system" "release" $.Release) }}
{{- end }}
