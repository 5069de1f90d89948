# Prefill at TP 4 and decode at TP 2 over RDMA, for Dynamo's Kubernetes operator.
# It needs a secret `sgl-disagg` with the key `token`. Apply network-policy.yaml with it.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: sgl-disagg
spec:
  backendFramework: sglang
  components:
    - name: frontend
      type: frontend
      replicas: 1
      podTemplate:
        spec:
          containers:
            - name: main
              # Built from ../docker/dynamo.Dockerfile. The operator reads Dynamo's version in the tag.
              image: &image sgl-disagg-dynamo:1.6.1
    - name: prefill
      type: prefill
      replicas: 1
      podTemplate:
        spec:
          terminationGracePeriodSeconds: 360
          containers:
            - name: main
              image: *image
              command: [python3, -m, dynamo.sglang]
              args:
                - --model-path=Qwen/Qwen3-32B
                - --tp-size=4
                - --host=0.0.0.0
                - --enable-metrics
                - --disaggregation-mode=prefill
                # Dynamo's parser knows only the built-in names. A variable replaces this one.
                - --disaggregation-transfer-backend=mooncake
              env: &environment
                - {name: SGL_DISAGG_REPLACE_MOONCAKE, value: "1"}
                # The operator turns this check off. It is how Dynamo hears of withheld memory.
                - {name: DYN_HEALTH_CHECK_ENABLED, value: "true"}
                # Prefill names itself by its pod's address. Narrow this to your pods' network.
                - name: SGL_DISAGG_PREFILL_HOSTS
                  value: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,fd00::/8
                - name: SGL_DISAGG_TOKEN
                  valueFrom:
                    secretKeyRef: {name: sgl-disagg, key: token}
                - name: SGLANG_HOST_IP
                  valueFrom:
                    fieldRef: {fieldPath: status.podIP}
              lifecycle: &draining
                # After SIGTERM alone, Dynamo gives a worker's requests only 5 s.
                preStop:
                  exec:
                    command: [sgl-disagg, drain, "127.0.0.1:9090", --timeout=300]
              resources:
                limits:
                  nvidia.com/gpu: "4"
                  # The name comes from your RDMA device plugin.
                  rdma/hca: "1"
              securityContext: &pinning
                # RDMA pins the memory that it registers.
                capabilities: {add: [IPC_LOCK]}
    - name: decode
      type: decode
      replicas: 1
      podTemplate:
        spec:
          terminationGracePeriodSeconds: 360
          containers:
            - name: main
              image: *image
              command: [python3, -m, dynamo.sglang]
              args:
                - --model-path=Qwen/Qwen3-32B
                - --tp-size=2
                - --host=0.0.0.0
                - --enable-metrics
                - --disaggregation-mode=decode
                - --disaggregation-transfer-backend=mooncake
              env: *environment
              lifecycle: *draining
              resources:
                limits:
                  nvidia.com/gpu: "2"
                  rdma/hca: "1"
              securityContext: *pinning
