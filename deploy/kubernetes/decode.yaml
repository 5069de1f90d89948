# Each replica is one decode server on two nodes, at TP 16.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: decode
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/component: decode}
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: 360
        containers:
          - name: sglang
            image: sgl-disagg-ext
            command:
              - sglang
              - serve
              - --model-path=$(MODEL)
              - --tp-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
              - --host=0.0.0.0
              - --port=30000
              - --enable-metrics
              - --admin-api-key=$(SGLANG_ADMIN_API_KEY)
              - --disaggregation-mode=decode
              - --disaggregation-transfer-backend=mooncake_ext
            envFrom:
              - configMapRef: {name: settings}
            env:
              - name: SGLANG_HOST_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
              - name: SGL_DISAGG_TOKEN
                valueFrom:
                  secretKeyRef: {name: sgl-disagg, key: token}
              - name: SGLANG_ADMIN_API_KEY
                valueFrom:
                  secretKeyRef: {name: sgl-disagg, key: router-key}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: sgl-disagg, key: hf-token, optional: true}
            lifecycle:
              # Every node waits for the first, because the server dies with any one of them.
              preStop:
                exec:
                  command: [sh, -c, 'sgl-disagg drain "$LWS_LEADER_ADDRESS:30000" --timeout=300']
            ports:
              - {name: http, containerPort: 30000}
            # SGLang's own check gives up after 20 s, so the timeouts are longer.
            startupProbe:
              httpGet: &health {path: /health, port: http}
              timeoutSeconds: 25
              periodSeconds: 30
              failureThreshold: 120
            readinessProbe:
              httpGet: *health
              timeoutSeconds: 25
              periodSeconds: 30
              failureThreshold: 2
            # Also fails while too much memory is withheld for an unresponsive prefill. That gets
            # five minutes to recover or die; then a restart frees the memory.
            livenessProbe:
              httpGet: *health
              timeoutSeconds: 25
              periodSeconds: 30
              failureThreshold: 10
            resources:
              limits:
                nvidia.com/gpu: 8
                # The name comes from your RDMA device plugin.
                rdma/hca: 1
            securityContext:
              # RDMA pins the memory that it registers.
              capabilities: {add: [IPC_LOCK]}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
              - {name: models, mountPath: /root/.cache/huggingface}
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        volumes:
          - name: shm
            emptyDir: {medium: Memory}
          - name: models
            hostPath: {path: /var/cache/sgl-disagg, type: DirectoryOrCreate}
