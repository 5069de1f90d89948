# SGLang's API and its collectives have no key, so only those who need a port may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: prefill}
  policyTypes: [Ingress]
  ingress:
    # A server's nodes pick random ports for their collectives.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: prefill}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: decode}
      ports:
        - port: 8998
        - {port: 17100, endPort: 17199}
        # Over RDMA, the receiving engine looks the sender up.
        - {port: 15000, endPort: 17000}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: router}
        - namespaceSelector:
            matchLabels: {sgl-disagg/monitoring: "true"}
      ports:
        - port: 30000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: decode
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: decode}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: decode}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: prefill}
      ports:
        - {port: 15000, endPort: 17000}
        # Decode listens on these only with SGL_DISAGG_REUSE.
        - {port: 17100, endPort: 17199}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: router}
        - namespaceSelector:
            matchLabels: {sgl-disagg/monitoring: "true"}
      ports:
        - port: 30000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bootstrap
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: bootstrap}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: prefill}
        - podSelector:
            matchLabels: {app.kubernetes.io/component: decode}
        - namespaceSelector:
            matchLabels: {sgl-disagg/monitoring: "true"}
      ports:
        - port: 8998
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: router
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {sgl-disagg/client: "true"}
      ports:
        - port: 8000
