{{- if eq (include "apiserver-lb.announce" .) "bgp" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-bgp
  namespace: {{ .Release.Namespace }}
data: {{- include "apiserver-lb.bgpFiles" . | trim | nindent 2 }}
{{- end }}
