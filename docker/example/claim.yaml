# An unprivileged pod that claims 10 GiB of a GPU, stores a text there and reads it back.
apiVersion: v1
kind: Namespace
metadata:
  name: vision
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: ten-gib, namespace: vision}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpupool
            capacity: {requests: {memory: 10Gi}}
---
apiVersion: v1
kind: Pod
metadata: {name: hello, namespace: vision}
spec:
  resourceClaims:
    - {name: memory, resourceClaimTemplateName: ten-gib}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: hello
      image: gpupool:0.2.0
      command:
        - sh
        - -ec
        - |
          echo "Hello from GPU memory" | gpupool put - --name hello --evictable
          gpupool get hello -
      resources:
        claims: [{name: memory}]
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
