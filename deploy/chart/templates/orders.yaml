# Its annotations hold the drains for the whole cluster. It has no address and no endpoints.
apiVersion: v1
kind: Service
metadata:
  name: apiserver-lb
  namespace: kube-system
spec:
  clusterIP: None
