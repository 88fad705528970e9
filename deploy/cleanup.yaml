# Removes what apiserver-lb.yaml left on one node. It fails, and is tried again, while an agent still runs there.
# Replace NODE_NAME, as docs/helm.md shows.
apiVersion: v1
kind: Pod
metadata:
  name: apiserver-lb-cleanup-NODE_NAME
  namespace: kube-system
  labels:
    app.kubernetes.io/name: apiserver-lb-cleanup
spec:
  nodeName: NODE_NAME
  hostNetwork: true
  restartPolicy: OnFailure
  automountServiceAccountToken: false
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  tolerations:
    - operator: Exists
  containers:
    - name: cleanup
      image: localhost/apiserver-lb:0.2.0
      command: [lbctl, cleanup, --pin-dir=/host/bpf/apiserver-lb, --state-dir=/host/lib/apiserver-lb]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [BPF, NET_ADMIN, NET_RAW]
        seLinuxOptions:
          type: spc_t
      volumeMounts:
        - {name: bpffs, mountPath: /host/bpf}
        - {name: lib, mountPath: /host/lib}
  volumes:
    - name: bpffs
      hostPath: {path: /sys/fs/bpf}
    # The parent, since a mount point cannot be removed.
    - name: lib
      hostPath: {path: /var/lib}
