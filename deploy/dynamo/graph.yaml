# Prefill at TP 4 and decode at TP 2, for Dynamo's Kubernetes operator.
# The image is Dynamo's SGLang runtime with this package installed; see docs/deploy.md.
# It needs a secret `sgl-disagg` with the key `token`. Apply network-policy.yaml with it.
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
            # Prefill names itself by its pod's address. Narrow this to your pods' network.
            - name: SGL_DISAGG_PREFILL_HOSTS
              value: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,fd00::/8
            - name: SGL_DISAGG_TOKEN
              valueFrom:
                secretKeyRef: {name: sgl-disagg, key: token}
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
