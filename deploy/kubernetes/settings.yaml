# The environment that prefill and decode share. network-policy.yaml repeats the ports.
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  MODEL: Qwen/Qwen3-235B-A22B
  SGL_DISAGG_TRANSPORT: rdma
  SGL_DISAGG_BOOTSTRAP_URL: http://bootstrap:8998
  # The router names a prefill by its pod's address. Narrow this to your pods' network.
  SGL_DISAGG_PREFILL_HOSTS: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,fd00::/8
  SGL_DISAGG_CONTROL_PORTS: 17100-17199
  MC_MIN_RPC_PORT: "15000"
  MC_MAX_RPC_PORT: "17000"
