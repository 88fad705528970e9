{{- $fullName := include "apiserver-lb.fullName" . }}
{{- /*
The hooks of `helm uninstall`. First each node checks that no client depends on a VIP. Helm then deletes the agents, and
each node removes what its agent left. `helm test` has each node check its kubelet. Helm waits only for a Job, so in each
phase one waits for the nodes.
*/}}
{{- $release := printf "--release=%s" $fullName | quote }}
{{- $backends := include "apiserver-lb.backends" . }}
{{- $pins := clean .Values.host.pinDir }}
{{- $state := clean .Values.host.stateDir }}
{{- range $step := list
  (dict "name" "test" "label" "test" "phases" "test" "action" "test")
  (dict "name" "check" "label" "check" "phases" "pre-delete" "action" "check")
  (dict "name" "clean" "label" "clean" "phases" "post-delete" "action" "clean" "controlPlane" false)
  (dict "name" "clean-control-plane" "label" "clean" "phases" "post-delete" "action" "clean-with-cluster" "controlPlane" true) }}
{{- with $ }}
{{- $checks := ne $step.label "clean" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $fullName }}-{{ $step.name }}
  namespace: {{ .Release.Namespace }}
  labels: &labels
    app.kubernetes.io/name: apiserver-lb-{{ $step.name }}
    app.kubernetes.io/instance: {{ quote $fullName }}
    apiserver-lb/hook: {{ $step.label }}
  {{- include "apiserver-lb.hook" (dict "phases" $step.phases "weight" 1) | nindent 2 }}
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ $fullName }}-{{ ternary "test" "uninstall" (eq $step.phases "test") }}{{ if $step.controlPlane }}-control-plane{{ end }}
      # A node that is full, or short of disk, must take the pod all the same.
      priorityClassName: system-node-critical
      # The pod of a node that is down then leaves the API at once.
      terminationGracePeriodSeconds: 0
      {{- $values := .Values }}
      {{- $roles := ternary (list true false) (list $step.controlPlane) $checks }}
      {{- /* A worker that the chart leaves out must not pass for protected. */}}
      {{- if and (eq $step.name "test") (not (include "apiserver-lb.isEverywhere" .)) }}
        {{- $values = set (omit .Values "nodeSelector" "affinity") "tolerations" (list (dict "operator" "Exists")) }}
        {{- $roles = list false }}
      {{- end }}
      {{- include "apiserver-lb.pod" (dict "Values" $values) | nindent 6 }}
      tolerations: {{- toYaml $values.tolerations | nindent 8 }}
      {{- $terms := list }}
      {{- range $roles }}
        {{- $terms = append $terms (include "apiserver-lb.byRole" . | fromYaml) }}
      {{- end }}
      {{- include "apiserver-lb.affinity" (dict "values" (dict "affinity" (pick ($values.affinity | default dict) "nodeAffinity")) "terms" $terms) | nindent 6 }}
      containers:
        - name: lbctl
          {{- include "apiserver-lb.image" . | nindent 10 }}
          command:
            - lbctl
            - hook
            - {{ $step.action }}
            - {{ $release }}
            {{- with $backends }}
            - {{ quote . }}
            {{- end }}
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
  (dict "name" "kubelets-are-protected" "phases" "test" "action" "wait-for-tests")
  (dict "name" "no-client-needs-a-vip" "phases" "pre-delete" "action" "wait-for-checks")
  (dict "name" "nodes-are-clean" "phases" "post-delete" "action" "wait-for-cleanups") }}
{{- with $ }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ printf "%s-%s" $fullName $step.name | trunc 63 | trimSuffix "-" }}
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
      serviceAccountName: {{ $fullName }}-{{ ternary "test" "uninstall" (eq $step.phases "test") }}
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
          command: [lbctl, hook, {{ $step.action }}, {{ $release }}{{ with $backends }}, {{ quote . }}{{ end }}]
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "apiserver-lb.securityContext" list | nindent 10 }}
{{- end }}
{{- end }}
