apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
    spec:
      serviceAccountName: router
      enableServiceLinks: false
      # The router drains for up to 180 s.
      terminationGracePeriodSeconds: 190
      containers:
        - name: router
          image: sgl-disagg-ext
          command:
            - smg
            - launch
            - --pd-disaggregation
            - --host=0.0.0.0
            - --port=8000
            # Without a key, a client could add a worker of its own and be sent others' prompts.
            - --control-plane-api-keys=operator:operator:admin:$(ADMIN_KEY)
            # By pod, since a Service could send a request and its lookup to different servers.
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=30000
            # Only a server's first node takes requests.
            - --prefill-selector
            - app.kubernetes.io/component=prefill
            - leaderworkerset.sigs.k8s.io/worker-index=0
            - --decode-selector
            - app.kubernetes.io/component=decode
            - leaderworkerset.sigs.k8s.io/worker-index=0
            - --prefill-policy=cache_aware
            - --decode-policy=round_robin
            # Discovery drops only deleted pods, so these checks and retries are what avoids a sick one.
            - --health-check-endpoint=/health/routing
            - --health-check-interval-secs=1
            - --health-check-timeout-secs=3
            - --health-failure-threshold=2
            - --retry-max-retries=10
            - --disable-circuit-breaker
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: sgl-disagg, key: router-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: sgl-disagg, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: router}
subjects:
  - {kind: ServiceAccount, name: router}
