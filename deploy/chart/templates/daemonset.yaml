{{- /* With a floating VIP, the control-plane nodes get a DaemonSet of their own. */}}
{{- $announce := include "apiserver-lb.announce" . }}
{{- $bgp := .Values.floatingVip.bgp | default dict }}
{{- range $floating := ternary (list false true) (list false) (ne $announce "") }}
{{- with $ }}
{{- $speaks := and $floating (eq $announce "bgp") }}
{{- $routes := and $floating (eq $announce "route") }}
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
      {{- if $speaks }}
      annotations:
        checksum/bgp: {{ include "apiserver-lb.bgpFiles" . | sha256sum }}
      {{- end }}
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
      {{- if $announce }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- if and $bgp.nodes $floating }}
              {{- range $node, $_ := $bgp.nodes }}
              - matchFields:
                  - {key: metadata.name, operator: In, values: [{{ quote $node }}]}
              {{- end }}
              {{- else if $bgp.nodes }}
              - matchFields:
                  {{- range $node, $_ := $bgp.nodes }}
                  - {key: metadata.name, operator: NotIn, values: [{{ quote $node }}]}
                  {{- end }}
              {{- else }}
              - matchExpressions:
                  - key: node-role.kubernetes.io/control-plane
                    operator: {{ ternary "Exists" "DoesNotExist" $floating }}
              {{- end }}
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
            - {{ printf "--floating-vip=%s" (join "," .Values.floatingVip.address) | quote }}
            - --forward={{ .Values.floatingVip.forward }}
            {{- end }}
            {{- if $speaks }}
            - --announce=bgp
            - --config=/etc/apiserver-lb/bgp/{{ ternary "all" "$(NODE_NAME)" (empty $bgp.nodes) }}.yaml
            {{- else if $routes }}
            - --announce=route
            - --route-table={{ include "apiserver-lb.number" (.Values.floatingVip.routeTable | default 198) }}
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
            {{- if $speaks }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- end }}
          {{- if ((.Values.monitoring).podMonitor).enabled }}
          ports:
            - {name: health, containerPort: {{ regexFind "[0-9]+$" .Values.healthAddress }}}
          {{- end }}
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
            {{- if $speaks }}
            - {name: bgp, mountPath: /etc/apiserver-lb/bgp, readOnly: true}
            {{- if $bgp.passwordSecret }}
            - {name: bgp-passwords, mountPath: /etc/apiserver-lb/passwords, readOnly: true}
            {{- end }}
            {{- else if $routes }}
            - {name: tun, mountPath: /dev/net}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: {{ dir .Values.host.pinDir }}, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: {{ .Values.host.cgroup | default "/sys/fs/cgroup" }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.host.stateDir }}, type: DirectoryOrCreate}
        {{- if $speaks }}
        - name: bgp
          configMap: {name: {{ .Release.Name }}-bgp}
        {{- with $bgp.passwordSecret }}
        - name: bgp-passwords
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
        {{- else if $routes }}
        - name: tun
          hostPath: {path: /dev/net, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
{{- end }}
