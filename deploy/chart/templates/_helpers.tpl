{{/* The seeds. A pod cannot count on the service IP, so without any they are looked up now. */}}
{{- define "apiserver-lb.backends" -}}
{{- $backends := .Values.backends -}}
{{- if not $backends -}}
  {{- range $subset := (lookup "v1" "Endpoints" "default" "kubernetes").subsets -}}
    {{- range .addresses -}}
      {{- $host := ternary (printf "[%s]" .ip) .ip (contains ":" .ip) -}}
      {{- $backends = append $backends (printf "%s:%v" $host (first $subset.ports).port) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- required "the cluster's apiservers could not be looked up: set backends, as in --set 'backends={192.0.2.11,192.0.2.12}'" (join "," $backends) -}}
{{- end -}}

{{- define "apiserver-lb.calicoMode" -}}
{{- $everywhere := and (not .Values.nodeSelector) (has (dict "operator" "Exists") (.Values.tolerations | default list)) -}}
{{- ternary .Values.calico.configMap "never" $everywhere -}}
{{- end -}}

{{/* A Role or ClusterRole's binding to our service account. */}}
{{- define "apiserver-lb.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ .release.Name }}
    namespace: {{ .release.Namespace }}
{{- end -}}

{{/* Where kubelet finds the health port. Without a host it uses the node's address. */}}
{{- define "apiserver-lb.probe" -}}
{{- $host := regexReplaceAll ":[0-9]+$" .Values.healthAddress "" | trimAll "[]" -}}
{{- if not (has $host (list "0.0.0.0" "::")) }}host: {{ quote $host }}, {{ end }}port: {{ regexFind "[0-9]+$" .Values.healthAddress }}
{{- end -}}

{{/* The value of --intercept, or nothing. */}}
{{- define "apiserver-lb.intercept" -}}
{{- $intercept := .Values.intercept | default list | join "," | nospace | lower -}}
{{- if and $intercept (eq .Values.dataplane "proxy") -}}
  {{- fail "intercept needs eBPF: leave out either it or dataplane=proxy" -}}
{{- end -}}
{{- $intercept -}}
{{- end -}}
