# Dynamo's request plane has no key, so the graph's pods take connections only from each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sgl-disagg
spec:
  podSelector: &graph
    matchLabels: {nvidia.com/dynamo-graph-deployment-name: sgl-disagg}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *graph
    - from:
        - namespaceSelector:
            matchLabels: {sgl-disagg/monitoring: "true"}
      ports:
        # A worker's health and metrics.
        - port: 9090
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sgl-disagg-frontend
spec:
  podSelector:
    matchLabels:
      nvidia.com/dynamo-graph-deployment-name: sgl-disagg
      nvidia.com/dynamo-component-type: frontend
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {sgl-disagg/client: "true"}
        - namespaceSelector:
            matchLabels: {sgl-disagg/monitoring: "true"}
      ports:
        - port: 8000
