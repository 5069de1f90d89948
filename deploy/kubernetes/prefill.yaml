# Each replica is one prefill server on two nodes: a pipeline stage of TP 8 on each.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: prefill
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/component: prefill}
        # The router reads this and passes it on to decode.
        annotations: {sglang.ai/bootstrap-port: "8998"}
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
              - --tp-size=8
              - --pp-size=2
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
              - --host=0.0.0.0
              - --port=30000
              - --enable-metrics
              - --admin-api-key=$(SGLANG_ADMIN_API_KEY)
              - --disaggregation-mode=prefill
              - --disaggregation-transfer-backend=mooncake_ext
              - --disaggregation-bootstrap-port=8998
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
