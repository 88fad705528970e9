{{- $fullName := include "apiserver-lb.fullName" . }}
{{- $release := .Release }}
{{- $controlPlane := printf "%s-control-plane" $fullName }}
{{- $all := list $fullName $controlPlane }}
{{- range $all }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  namespace: {{ $release.Namespace }}
{{- end }}

{{- /* Every agent reads. */}}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $all "name" (printf "%s-discovery" $fullName) "namespace" "default" "rules" (list
  (dict "group" "discovery.k8s.io" "resources" "endpointslices" "verbs" "list, watch")
  (dict "resources" "services" "names" "kubernetes" "verbs" "get, list, watch"))) }}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $all "name" (printf "%s-read-drains" $fullName) "namespace" "kube-system" "rules" (list
  (dict "resources" "services" "names" "apiserver-lb" "verbs" "list, watch"))) }}
{{- if has "auto" (splitList "," (include "apiserver-lb.intercept" .)) }}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $all "name" (printf "%s-cluster-info" $fullName) "namespace" "kube-public" "rules" (list
  (dict "resources" "configmaps" "names" "cluster-info" "verbs" "get"))) }}
{{- end }}

{{- /* Only those of control-plane nodes write. They record Events, drain for a cordon, and copy an earlier release's drains. */}}
{{- $writers := list $controlPlane }}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $writers "name" (printf "%s-write-drains" $fullName) "namespace" "kube-system" "rules" (list
  (dict "resources" "services" "names" "apiserver-lb" "verbs" "get, patch")
  (dict "resources" "events" "verbs" "create"))) }}
{{- if .Values.drainOnCordon }}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $writers "name" (printf "%s-cordon" $fullName) "rules" (list
  (dict "resources" "nodes" "verbs" "list, watch"))) }}
{{- end }}
{{- if ne (include "apiserver-lb.calicoMode" .) "never" }}
{{- $name := printf "%s-calico" $fullName }}
{{- /* Which namespace has the ConfigMap depends on how Calico is installed. */}}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $writers "name" $name "rules" (list
  (dict "resources" "configmaps" "names" "kubernetes-services-endpoint" "verbs" "get, list, watch")
  (dict "group" "operator.tigera.io" "resources" "installations" "names" "default" "verbs" "get"))) }}
{{- /* RBAC cannot limit a create to one name. */}}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $writers "name" $name "namespace" .Values.calico.namespace "rules" (list
  (dict "resources" "configmaps" "names" "kubernetes-services-endpoint" "verbs" "update")
  (dict "resources" "configmaps, events" "verbs" "create")
  (dict "group" "apps" "resources" "daemonsets, deployments" "names" "calico-node, calico-typha, calico-kube-controllers" "verbs" "get"))) }}
{{- end }}
{{- if eq (include "apiserver-lb.announce" .) "l2" }}
{{- include "apiserver-lb.grant" (dict "release" $release "to" $writers "name" (printf "%s-lease" $fullName) "namespace" "kube-system" "rules" (list
  (dict "group" "coordination.k8s.io" "resources" "leases" "names" "apiserver-lb-floating-vip" "verbs" "get, update")
  (dict "group" "coordination.k8s.io" "resources" "leases" "verbs" "create"))) }}
{{- end }}
