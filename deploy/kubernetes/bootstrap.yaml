apiVersion: apps/v1
kind: Deployment
metadata:
  name: bootstrap
spec:
  # Its state is in memory, so two at once would each know only some of the ranks.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {app.kubernetes.io/component: bootstrap}
  template:
    metadata:
      labels: {app.kubernetes.io/component: bootstrap}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: bootstrap
          image: sgl-disagg-daemon
          command: [sgl-disagg, bootstrap, --host=0.0.0.0, --port=8998]
          env:
            - name: SGL_DISAGG_TOKEN
              valueFrom:
                secretKeyRef: {name: sgl-disagg, key: token}
          ports:
            - {name: http, containerPort: 8998}
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: bootstrap
spec:
  # The ranks' renewals refill a new daemon, so they must reach it before it is ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: bootstrap}
  ports:
    - {name: http, port: 8998, targetPort: http}
