{{- $fullName := include "apiserver-lb.fullName" . }}
{{- if eq (include "apiserver-lb.announce" .) "bgp" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullName }}-bgp
  namespace: {{ .Release.Namespace }}
data: {{- include "apiserver-lb.bgpFiles" . | trim | nindent 2 }}
{{- end }}
