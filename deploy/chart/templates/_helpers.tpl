{{/* What our objects' names start with. As a dependency, the chart must not take its parent's. */}}
{{- define "apiserver-lb.fullName" -}}
{{- $suffix := .Values.nameOverride | default (ternary .Chart.Name "" (contains "/charts/" .Template.BasePath)) -}}
{{- $name := .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-%s" .Release.Name $suffix) (contains $suffix .Release.Name)) -}}
{{- $name | trunc 49 | trimSuffix "-" -}}
{{- end -}}

{{/* The argument with the seeds, if there are any. Without them an agent starts from the `kubernetes` Service. */}}
{{- define "apiserver-lb.backends" -}}
{{- $backends := .Values.backends | default list -}}
{{- if not $backends -}}
  {{- $slice := lookup "discovery.k8s.io/v1" "EndpointSlice" "default" "kubernetes" -}}
  {{- range $slice.endpoints -}}
    {{- range .addresses -}}
      {{- $host := ternary (printf "[%s]" .) . (contains ":" .) -}}
      {{- $backends = append $backends (printf "%s:%v" $host (first $slice.ports).port) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- with $backends }}--backend={{ join "," . }}{{ end -}}
{{- end -}}

{{/* The default VIP that an agent has written into Calico's ConfigMap. Beside a named endpoint it must be named too, to stay served. */}}
{{- define "apiserver-lb.calicoVip" -}}
{{- if not (has (include "apiserver-lb.intercept" .) (list "" "auto")) -}}
  {{- $map := lookup "v1" "ConfigMap" .Values.calico.namespace "kubernetes-services-endpoint" -}}
  {{- $host := dig "data" "KUBERNETES_SERVICE_HOST" "" $map -}}
  {{- if dig "metadata" "annotations" "apiserver-lb/published" "" $map -}}
    {{- get (dict "127.0.0.1" "127.0.0.1:6443" "localhost" "127.0.0.1:6443" "::1" "[::1]:6443") $host -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Something, if the agents run on every node. */}}
{{- define "apiserver-lb.isEverywhere" -}}
{{- $required := ((.Values.affinity).nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution -}}
{{- if and (not .Values.nodeSelector) (not $required) (has (dict "operator" "Exists") (.Values.tolerations | default list)) }}yes{{ end -}}
{{- end -}}

{{- define "apiserver-lb.calicoMode" -}}
{{- ternary "never" .Values.calico.configMap (empty (include "apiserver-lb.isEverywhere" .)) -}}
{{- end -}}

{{/* The annotations of an object that exists only while Helm runs these `phases` of a test or an uninstall. */}}
{{- define "apiserver-lb.hook" -}}
annotations:
  helm.sh/hook: {{ .phases }}
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded{{ if eq .phases "test" }},hook-failed{{ end }}
{{- end -}}

{{/* A Role in `namespace`, or without one a ClusterRole, and its binding to the service accounts `to`. */}}
{{- define "apiserver-lb.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- range $object := list $kind (printf "%sBinding" $kind) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- with $.phases }}
  {{- include "apiserver-lb.hook" (dict "phases" . "weight" 0) | nindent 2 }}
  {{- end }}
{{- if eq $object $kind }}
rules:
  {{- range $.rules }}
  - apiGroups: [{{ .group | default "" | quote }}]
    resources: [{{ .resources }}]
    {{- with .names }}
    resourceNames: [{{ . }}]
    {{- end }}
    verbs: [{{ .verbs }}]
  {{- end }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.name }}
subjects:
  {{- range $.to }}
  - kind: ServiceAccount
    name: {{ . }}
    namespace: {{ $.release.Namespace }}
  {{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* What all of our pods have in common. */}}
{{- define "apiserver-lb.pod" -}}
hostNetwork: true
dnsPolicy: Default
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
nodeSelector: {{- toYaml (merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict)) | nindent 2 }}
securityContext:
  seccompProfile: {{- toYaml (.Values.seccompProfile | default (dict "type" "RuntimeDefault")) | nindent 4 }}
{{- end -}}

{{- define "apiserver-lb.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- /* Helm reads a number as a float, and would print a large one with an exponent. */ -}}
{{- if and (not (kindIs "string" $tag)) (eq (float64 $tag) (floor $tag)) }}{{ $tag = int64 $tag }}{{ end -}}
image: {{ printf "%s:%v%s" .Values.image.repository $tag (.Values.image.digest | default "" | printf "@%s" | trimSuffix "@") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* It takes the list of capabilities. */}}
{{- define "apiserver-lb.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: [{{ join ", " . }}]
  seLinuxOptions:
    type: spc_t
    {{- end }}
{{- end -}}

{{/* It takes whether the node must be a control-plane node, or must not. No kubelet can give itself this label. */}}
{{- define "apiserver-lb.byRole" -}}
matchExpressions:
  - {key: node-role.kubernetes.io/control-plane, operator: {{ ternary "Exists" "DoesNotExist" . }}}
{{- end -}}

{{/* The value `affinity`, for those of its nodes that also match one of our `terms`. */}}
{{- define "apiserver-lb.affinity" -}}
{{- $affinity := deepCopy (.values.affinity | default dict) -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $terms := list -}}
{{- range $theirs := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
  {{- range $ours := $.terms -}}
    {{- $term := dict -}}
    {{- range $key := list "matchExpressions" "matchFields" -}}
      {{- with concat (get $ours $key | default list) (get $theirs $key | default list) }}{{ $_ := set $term $key . }}{{ end -}}
    {{- end -}}
    {{- $terms = append $terms $term -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
affinity: {{- toYaml (set $affinity "nodeAffinity" $nodes) | nindent 2 }}
{{- end -}}

{{/* Text for an argument or a variable, in which kubelet would otherwise expand dollar signs. */}}
{{- define "apiserver-lb.literal" -}}
{{- replace "$" "$$" . | quote -}}
{{- end -}}

{{/* Where kubelet finds the health port. Without a host it uses the node's address. */}}
{{- define "apiserver-lb.probe" -}}
{{- $host := regexReplaceAll ":[0-9]+$" .Values.healthAddress "" | trimAll "[]" -}}
{{- if not (has $host (list "0.0.0.0" "::")) }}host: {{ quote $host }}, {{ end }}port: {{ regexFind "[0-9]+$" .Values.healthAddress }}
{{- end -}}

{{/* The value of --intercept, or nothing. */}}
{{- define "apiserver-lb.intercept" -}}
{{- $intercept := regexReplaceAll "\\s*,\\s*" (.Values.intercept | default list | join "," | trim | lower) "," -}}
{{- if ne $intercept "off" }}{{ $intercept }}{{ end -}}
{{- end -}}

{{/* How the floating VIP is announced, or nothing if there is none. */}}
{{- define "apiserver-lb.announce" -}}
{{- $floating := .Values.floatingVip -}}
{{- $announce := $floating.announce | default "l2" -}}
{{- if and (ne $announce "bgp") (or ($floating.bgp).peers ($floating.bgp).nodes) -}}
  {{- fail "floatingVip.bgp needs floatingVip.announce=bgp" -}}
{{- end -}}
{{- if $floating.address -}}
  {{- $announce -}}
{{- else if ne $announce "l2" -}}
  {{- fail (printf "floatingVip.announce=%s needs floatingVip.address" $announce) -}}
{{- end -}}
{{- end -}}

{{/* Helm reads a number as a float, and would print a large one with an exponent. */}}
{{- define "apiserver-lb.number" -}}
{{- if kindIs "string" . }}{{ . }}{{ else }}{{ int64 . }}{{ end -}}
{{- end -}}

{{/* The agents' configuration files for BGP, by name: one for each node that is named, or else one for all. */}}
{{- define "apiserver-lb.bgpFiles" -}}
{{- $bgp := .Values.floatingVip.bgp | default dict -}}
{{- range $name, $node := $bgp.nodes | default (dict "all" dict) }}
{{- $node = $node | default dict }}
{{ printf "%s.yaml" $name | quote }}: |
  {{- $whose := ternary (printf " for the node %s" $name) "" (not (empty $bgp.nodes)) }}
  {{- $asn := required (printf "set floatingVip.bgp.asn%s" $whose) ($node.asn | default $bgp.asn) }}
  bgp-asn: {{ include "apiserver-lb.number" $asn | quote }}
  {{- with $node.routerId }}
  bgp-router-id: {{ quote . }}
  {{- end }}
  bgp-peer:
  {{- range $node.peers | default $bgp.peers }}
    {{- $peer := printf "%s,asn=%s" .address (include "apiserver-lb.number" .asn) }}
    {{- with .passwordKey }}
      {{- $_ := required "a passwordKey needs floatingVip.bgp.passwordSecret" $bgp.passwordSecret }}
      {{- $peer = printf "%s,password-file=/etc/apiserver-lb/passwords/%s" $peer . }}
    {{- end }}
    {{- with .source }}{{ $peer = printf "%s,source=%s" $peer . }}{{ end }}
    {{- if .multihop }}{{ $peer = printf "%s,multihop" $peer }}{{ end }}
    - {{ quote $peer }}
  {{- else }}
    {{- fail (printf "set floatingVip.bgp.peers%s" $whose) }}
  {{- end }}
{{- end }}
{{- end -}}
