apiVersion: v1
kind: Namespace
metadata:
  name: gpupool
  labels:
    # The other two levels forbid hostPath volumes. No container here is privileged.
    pod-security.kubernetes.io/enforce: privileged
