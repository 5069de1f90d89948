# The environment that prefill and decode share. network-policy.yaml repeats the ports.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  MODEL: Qwen/Qwen3-235B-A22B
  SGL_DISAGG_TRANSPORT: rdma
  SGL_DISAGG_BOOTSTRAP_URL: http://bootstrap:8998
  SGL_DISAGG_CONTROL_PORTS: 17100-17199
  MC_MIN_RPC_PORT: "15000"
  MC_MAX_RPC_PORT: "17000"
