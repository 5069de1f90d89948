apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sgl-disagg
resources:
  - settings.yaml
  - network-policy.yaml
  - bootstrap.yaml
  - prefill.yaml
  - decode.yaml
  - router.yaml
  # With the Prometheus Operator:
  # - pod-monitors.yaml
# Set newName and newTag to what you pushed.
images:
  - name: sgl-disagg-ext
    newName: sgl-disagg-ext
    newTag: local
  - name: sgl-disagg-daemon
    newName: sgl-disagg-daemon
    newTag: local
