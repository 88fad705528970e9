{{- /*
The hooks of `helm uninstall`. First each node checks that no client depends on a VIP. Helm then deletes the agents, and
each node removes what its agent left. Helm waits only for a Job, so in both phases one waits for the nodes.
*/}}
{{- $release := printf "--release=%s" .Release.Name | quote }}
{{- $backends := printf "--backend=%s" (include "apiserver-lb.backends" .) | quote }}
{{- $pins := clean .Values.host.pinDir }}
{{- $state := clean .Values.host.stateDir }}
{{- range $step := list
  (dict "name" "check" "label" "check" "phases" "pre-delete" "action" "check")
  (dict "name" "clean" "label" "clean" "phases" "post-delete" "action" "clean" "controlPlane" false)
  (dict "name" "clean-control-plane" "label" "clean" "phases" "post-delete" "action" "clean-with-cluster" "controlPlane" true) }}
{{- with $ }}
{{- $checks := eq $step.label "check" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-{{ $step.name }}
  namespace: {{ .Release.Namespace }}
  labels: &labels
    app.kubernetes.io/name: apiserver-lb-{{ $step.name }}
    app.kubernetes.io/instance: {{ quote .Release.Name }}
    apiserver-lb/uninstall: {{ $step.label }}
  {{- include "apiserver-lb.hook" (dict "phases" $step.phases "weight" 1) | nindent 2 }}
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-uninstall{{ if $step.controlPlane }}-control-plane{{ end }}
      # A node that is full, or short of disk, must take the pod all the same.
      priorityClassName: system-node-critical
      # The pod of a node that is down then leaves the API at once.
      terminationGracePeriodSeconds: 0
      {{- include "apiserver-lb.pod" . | nindent 6 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if not $checks }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - {{ include "apiserver-lb.byRole" $step.controlPlane | nindent 16 | trim }}
      {{- end }}
      containers:
        - name: lbctl
          {{- include "apiserver-lb.image" . | nindent 10 }}
          command:
            - lbctl
            - uninstall
            - {{ $step.action }}
            - {{ $release }}
            - {{ $backends }}
            - {{ include "apiserver-lb.literal" (printf "--pin-dir=/host/bpf/%s" (base $pins)) }}
            - {{ include "apiserver-lb.literal" (printf "--state-dir=/host/lib/%s" (base $state)) }}
            - --node=$(NODE_NAME)
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "apiserver-lb.securityContext" (ternary (list "BPF") (list "BPF" "NET_ADMIN" "NET_RAW") $checks) | nindent 10 }}
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf, readOnly: {{ $checks }}}
            - {name: lib, mountPath: /host/lib, readOnly: {{ $checks }}}
      # These are the parents, since a mount point cannot be removed.
      volumes:
        - name: bpffs
          hostPath: {path: {{ dir $pins | quote }}}
        - name: lib
          hostPath: {path: {{ dir $state | quote }}}
{{- end }}
{{- end }}
{{- range $step := list
  (dict "name" "no-client-needs-a-vip" "phases" "pre-delete" "action" "wait-for-checks")
  (dict "name" "nodes-are-clean" "phases" "post-delete" "action" "wait-for-cleanups") }}
{{- with $ }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ printf "%s-%s" .Release.Name $step.name | trunc 63 | trimSuffix "-" }}
  namespace: {{ .Release.Namespace }}
  {{- include "apiserver-lb.hook" (dict "phases" $step.phases "weight" 2) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  # A pod that is lost with its node is replaced, but its verdict is final.
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [1]}}
  template:
    spec:
      serviceAccountName: {{ .Release.Name }}-uninstall
      restartPolicy: Never
      terminationGracePeriodSeconds: 0
      {{- include "apiserver-lb.pod" . | nindent 6 }}
      # Tolerating every taint would let it be scheduled on a node that is down.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 0}
        - {key: node.kubernetes.io/not-ready, operator: Exists}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- range .Values.tolerations }}
        {{- if .key }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      containers:
        - name: lbctl
          {{- include "apiserver-lb.image" . | nindent 10 }}
          command: [lbctl, uninstall, {{ $step.action }}, {{ $release }}, {{ $backends }}]
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "apiserver-lb.securityContext" list | nindent 10 }}
{{- end }}
{{- end }}
