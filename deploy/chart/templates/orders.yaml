# Its annotations hold the drains for the whole cluster. It has no address and no endpoints.
apiVersion: v1
kind: Service
metadata:
  name: apiserver-lb
  namespace: kube-system
  {{- if not (include "apiserver-lb.isEverywhere" .) }}
  annotations:
    # The nodes that the chart leaves out may have agents of their own, which go on obeying the drains.
    helm.sh/resource-policy: keep
  {{- end }}
spec:
  clusterIP: None
