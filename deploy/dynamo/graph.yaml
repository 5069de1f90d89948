# Prefill at TP 4 and decode at TP 2, for Dynamo's Kubernetes operator.
# The image is Dynamo's SGLang runtime with this package installed; see docs/migrating.md.
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata:
  name: sgl-disagg
spec:
  services:
    frontend:
      componentType: frontend
      replicas: 1
      extraPodSpec:
        mainContainer:
          image: sgl-disagg-ext:dynamo
    prefill:
      componentType: worker
      subComponentType: prefill
      replicas: 1
      resources:
        limits:
          gpu: "4"
          # The name comes from your RDMA device plugin.
          custom: {rdma/hca: "1"}
      extraPodSpec:
        mainContainer:
          image: sgl-disagg-ext:dynamo
          command: [python3, -m, dynamo.sglang]
          args:
            - --model-path=Qwen/Qwen3-32B
            - --tp-size=4
            - --host=0.0.0.0
            - --disaggregation-mode=prefill
            # Dynamo's parser knows only the built-in names. The variable below replaces this one.
            - --disaggregation-transfer-backend=mooncake
          env: &environment
            - {name: SGL_DISAGG_REPLACE_MOONCAKE, value: "1"}
            - name: SGLANG_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          securityContext: &pinning
            # RDMA pins the memory that it registers.
            capabilities: {add: [IPC_LOCK]}
    decode:
      componentType: worker
      subComponentType: decode
      replicas: 1
      resources:
        limits:
          gpu: "2"
          custom: {rdma/hca: "1"}
      extraPodSpec:
        mainContainer:
          image: sgl-disagg-ext:dynamo
          command: [python3, -m, dynamo.sglang]
          args:
            - --model-path=Qwen/Qwen3-32B
            - --tp-size=2
            - --host=0.0.0.0
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=mooncake
          env: *environment
          securityContext: *pinning
