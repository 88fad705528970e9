{{- /* With a floating VIP, the control-plane nodes get a DaemonSet of their own. */}}
{{- range $floating := ternary (list false true) (list false) (ne .Values.floatingVip.address "") }}
{{- with $ }}
{{- $name := printf "%s%s" .Release.Name (ternary "-control-plane" "" $floating) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: apiserver-lb
      app.kubernetes.io/instance: {{ $name }}
  # No surge: a node's second agent waits for the first to stop, and so would never become ready.
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ ternary 1 "10%" $floating }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: apiserver-lb
        app.kubernetes.io/instance: {{ $name }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      hostNetwork: true
      dnsPolicy: Default
      priorityClassName: system-node-critical
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector: {{- toYaml (merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict)) | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- if .Values.floatingVip.address }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: node-role.kubernetes.io/control-plane
                    operator: {{ ternary "Exists" "DoesNotExist" $floating }}
      {{- end }}
      containers:
        - name: apiserver-lb
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - {{ printf "--backend=%s" (include "apiserver-lb.backends" .) | quote }}
            {{- with include "apiserver-lb.intercept" . }}
            - {{ printf "--intercept=%s" . | quote }}
            {{- end }}
            {{- with .Values.vips }}
            - {{ printf "--vip=%s" (join "," .) | quote }}
            {{- end }}
            - --dataplane={{ .Values.dataplane }}
            - --calico-configmap={{ include "apiserver-lb.calicoMode" . }}
            - {{ printf "--health-addr=%s" .Values.healthAddress | quote }}
            {{- if $floating }}
            - {{ printf "--floating-vip=%s" .Values.floatingVip.address | quote }}
            - --forward={{ .Values.floatingVip.forward }}
            {{- end }}
            {{- if .Values.host.cgroup }}
            - --cgroup=/host/cgroup
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          # A variable, so that lbctl in the container finds the pins too.
          env:
            - name: APISERVER_LB_PIN_DIR
              value: /host/bpf/{{ base .Values.host.pinDir }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, NET_BIND_SERVICE, NET_RAW, PERFMON]
            seLinuxOptions:
              type: spc_t
          livenessProbe:
            httpGet: { {{- include "apiserver-lb.probe" . }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { {{- include "apiserver-lb.probe" . }}, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          # AppArmor denies a container writes under /sys/fs/bpf, and its own /sys/fs/cgroup may not be the host's.
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: state, mountPath: /var/lib/apiserver-lb}
      volumes:
        - name: bpffs
          hostPath: {path: {{ dir .Values.host.pinDir }}, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: {{ .Values.host.cgroup | default "/sys/fs/cgroup" }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.host.stateDir }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
