{{- $fullName := include "apiserver-lb.fullName" . }}
{{- /*
Control-plane nodes have a DaemonSet of their own, because only their agents may write to the API. They also share the
floating VIP. With floatingVip.bgp.nodes, only the nodes that it names do, and any worker among those needs a third.
*/}}
{{- include "apiserver-lb.check" . }}
{{- $announce := include "apiserver-lb.announce" . }}
{{- $bgp := .Values.floatingVip.bgp | default dict }}
{{- range $suffix := concat (list "" "-control-plane") (ternary list (list "-bgp") (empty $bgp.nodes)) }}
{{- with $ }}
{{- $controlPlane := eq $suffix "-control-plane" }}
{{- $floating := and (ne $suffix "") (ne $announce "") }}
{{- $speaks := and $floating (eq $announce "bgp") }}
{{- $routes := and $floating (eq $announce "route") }}
{{- $name := printf "%s%s" $fullName $suffix }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  {{- with .Values.commonLabels }}
  labels: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: apiserver-lb
      app.kubernetes.io/instance: {{ $name }}
  # No surge: a node's second agent waits for the first to stop, and so would never become ready.
  updateStrategy:
    {{- if eq ((.Values.updateStrategy).type | default "") "OnDelete" }}
    type: OnDelete
    {{- else }}
    rollingUpdate:
      maxUnavailable: {{ ternary (((.Values.updateStrategy).rollingUpdate).maxUnavailable | default "10%") 1 (eq $suffix "") }}
    {{- end }}
  template:
    metadata:
      {{- $labels := dict "app.kubernetes.io/name" "apiserver-lb" "app.kubernetes.io/instance" $name }}
      labels: {{- toYaml (merge $labels (.Values.podLabels | default dict) (.Values.commonLabels | default dict)) | nindent 8 }}
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- if $speaks }}{{ $_ := set $annotations "checksum/bgp" (include "apiserver-lb.bgpFiles" . | sha256sum) }}{{ end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ ternary $name $fullName $controlPlane }}
      priorityClassName: {{ .Values.priorityClassName | default "system-node-critical" | quote }}
      {{- include "apiserver-lb.pod" . | nindent 6 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- $byRole := include "apiserver-lb.byRole" $controlPlane | fromYaml }}
      {{- $terms := list }}
      {{- $others := list }}
      {{- range $node, $_ := $bgp.nodes }}
        {{- $terms = append $terms (merge (dict "matchFields" (list (dict "key" "metadata.name" "operator" "In" "values" (list $node)))) $byRole) }}
        {{- $others = append $others (dict "key" "metadata.name" "operator" "NotIn" "values" (list $node)) }}
      {{- end }}
      {{- $terms = ternary (list $byRole) (ternary $terms (list (dict "matchFields" $others)) $floating) (empty $bgp.nodes) }}
      {{- include "apiserver-lb.affinity" (dict "values" .Values "terms" $terms) | nindent 6 }}
      containers:
        - name: apiserver-lb
          {{- include "apiserver-lb.image" . | nindent 10 }}
          args:
            - run
            {{- with include "apiserver-lb.backends" . }}
            - {{ quote . }}
            {{- end }}
            {{- with include "apiserver-lb.intercept" . }}
            - {{ printf "--intercept=%s" . | quote }}
            {{- end }}
            {{- with .Values.vips | default (include "apiserver-lb.calicoVip" . | splitList " " | compact) }}
            - {{ printf "--vip=%s" (join "," .) | quote }}
            {{- end }}
            {{- /* YAML reads a bare `off` as false. */}}
            {{- if has (toString .Values.pods) (list "off" "false") }}
            - --pods=off
            {{- end }}
            {{- if and $controlPlane .Values.drainOnCordon }}
            - --drain-on-cordon
            {{- end }}
            - --dataplane={{ .Values.dataplane }}
            - --calico-configmap={{ ternary (include "apiserver-lb.calicoMode" .) "never" $controlPlane }}
            - {{ printf "--health-addr=%s" .Values.healthAddress | quote }}
            {{- if $floating }}
            - {{ printf "--floating-vip=%s" (join "," .Values.floatingVip.address) | quote }}
            - --forward={{ .Values.floatingVip.forward | default "auto" }}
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
          # The first is a variable so that lbctl in the container finds the pins too.
          # By the second, the readiness probe knows this pod's agent from another on the node.
          env:
            - name: APISERVER_LB_PIN_DIR
              value: /host/bpf/apiserver-lb
            - name: APISERVER_LB_INSTANCE
              value: {{ quote $name }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
            {{- if $speaks }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- end }}
          {{- if ((.Values.monitoring).podMonitor).enabled }}
          ports:
            - {name: health, containerPort: {{ regexFind "[0-9]+$" .Values.healthAddress }}}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- include "apiserver-lb.securityContext" (list "BPF" "NET_ADMIN" "NET_BIND_SERVICE" "NET_RAW" "PERFMON") | nindent 10 }}
          livenessProbe:
            httpGet: { {{- include "apiserver-lb.probe" . }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { {{- include "apiserver-lb.probe" . }}, path: /readyz/{{ $name }}}
            periodSeconds: 5
            timeoutSeconds: 5
          # AppArmor denies a container writes under /sys/fs/bpf, and its own /sys/fs/cgroup may not be the host's.
          volumeMounts:
            - {name: bpffs, mountPath: /host/bpf/apiserver-lb}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: state, mountPath: /var/lib/apiserver-lb}
            {{- if $speaks }}
            - {name: bgp, mountPath: /etc/apiserver-lb/bgp, readOnly: true}
            {{- if $bgp.passwordSecret }}
            - {name: bgp-passwords, mountPath: /etc/apiserver-lb/passwords, readOnly: true}
            {{- end }}
            {{- else if $routes }}
            - {name: tun, mountPath: /dev/net, readOnly: true}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: {{ quote .Values.host.pinDir }}, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: {{ .Values.host.cgroup | default "/sys/fs/cgroup" | quote }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.host.stateDir }}, type: DirectoryOrCreate}
        {{- if $speaks }}
        - name: bgp
          configMap: {name: {{ $fullName }}-bgp}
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
