{{- $fullName := include "apiserver-lb.fullName" . }}
{{- /* These exist only while `helm test` or `helm uninstall` runs. */}}
{{- $release := .Release }}
{{- $reader := printf "%s-uninstall" $fullName }}
{{- $tester := printf "%s-test" $fullName }}
{{- $writer := printf "%s-uninstall-control-plane" $fullName }}
{{- range $account, $phases := dict $tester "test" $reader "pre-delete,post-delete" $writer "post-delete" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $release.Namespace }}
  {{- include "apiserver-lb.hook" (dict "phases" $phases "weight" 0) | nindent 2 }}
{{- end }}
{{- $both := dict "release" $release "to" (list $reader $writer) "name" $reader "phases" "pre-delete,post-delete" }}
{{- range list $both (dict "release" $release "to" (list $tester) "name" $tester "phases" "test") }}
{{- include "apiserver-lb.grant" (merge (dict "namespace" $release.Namespace "rules" (list
  (dict "resources" "pods" "verbs" "list")
  (dict "group" "apps" "resources" "daemonsets" "verbs" "get, list"))) .) }}
{{- end }}
{{- include "apiserver-lb.grant" (merge (dict "rules" (list
  (dict "resources" "services" "names" "apiserver-lb" "verbs" "get")
  (dict "resources" "configmaps" "names" "kubernetes-services-endpoint" "verbs" "get"))) $both) }}

{{- /* Where the chart is limited to some nodes, the others may have static pods, which need what is in the cluster. */}}
{{- $cleaner := dict "release" $release "to" (list $writer) "phases" "post-delete" }}
{{- $everywhere := include "apiserver-lb.isEverywhere" . }}
{{- if $everywhere }}
{{- include "apiserver-lb.grant" (merge (dict "name" (printf "%s-drains" $reader) "namespace" "default" "rules" (list
  (dict "resources" "services" "names" "kubernetes" "verbs" "get, patch"))) $cleaner) }}
{{- end }}
{{- if or $everywhere (eq (include "apiserver-lb.announce" .) "l2") }}
{{- include "apiserver-lb.grant" (merge (dict "name" (printf "%s-lease" $reader) "namespace" "kube-system" "rules" (list
  (dict "group" "coordination.k8s.io" "resources" "leases" "names" "apiserver-lb-floating-vip" "verbs" "delete"))) $cleaner) }}
{{- end }}
{{- if ne (include "apiserver-lb.calicoMode" .) "never" }}
{{- include "apiserver-lb.grant" (merge (dict "name" (printf "%s-calico" $reader) "namespace" .Values.calico.namespace "rules" (list
  (dict "resources" "configmaps" "names" "kubernetes-services-endpoint" "verbs" "update, delete"))) $cleaner) }}
{{- end }}
