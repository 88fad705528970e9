{{- $fullName := include "apiserver-lb.fullName" . }}
{{- $monitoring := .Values.monitoring | default dict }}
{{- if ($monitoring.podMonitor).enabled }}
{{- if regexMatch "^(127\\.|\\[::1\\])" .Values.healthAddress }}
  {{- fail "monitoring.podMonitor needs a healthAddress that Prometheus can reach: set healthAddress=0.0.0.0:6480" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $fullName }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml ($monitoring.podMonitor.labels | default dict) | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: apiserver-lb
    matchExpressions:
      - key: app.kubernetes.io/instance
        operator: In
        values: [{{ quote $fullName }}, {{ printf "%s-control-plane" $fullName | quote }}, {{ printf "%s-bgp" $fullName | quote }}]
  podMetricsEndpoints:
    - port: health
      interval: {{ $monitoring.podMonitor.interval | default "30s" | quote }}
      # The operator adds a label `endpoint` of its own, which would displace ours.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: apiserver-lb}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if ($monitoring.prometheusRule).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $fullName }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml ($monitoring.prometheusRule.labels | default dict) | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if ($monitoring.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $fullName }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml ($monitoring.dashboard.labels | default dict) | nindent 4 }}
data:
  apiserver-lb.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
