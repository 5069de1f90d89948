# The targets are those of deploy/docker/compose.yaml. The alert rules rely on the job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: sgl-disagg
    static_configs:
      - targets: ["prefill:30000", "decode:30000"]

  - job_name: sgl-disagg-bootstrap
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["bootstrap:8998"]
