# A client that maps memory from its own node's daemon. docs/kubernetes.md makes its Secret.
apiVersion: v1
kind: Pod
metadata:
  name: gpupool-example
  namespace: gpupool
spec:
  nodeSelector: {gpupool/enabled: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  runtimeClassName: nvidia
  automountServiceAccountToken: false
  enableServiceLinks: false
  restartPolicy: OnFailure
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    # The group that may open the daemon's sockets.
    supplementalGroups: [7411]
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: client
      image: gpupool-example:0.2.0
      env:
        - {name: GPUPOOL_SERVERS, value: "unix:/run/gpupool/gpupool.sock"}
        - {name: GPUPOOL_TOKEN_FILE, value: /var/lib/gpupool/token}
        # A process can map only memory of a GPU that it sees.
        - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: socket, mountPath: /run/gpupool, readOnly: true}
        - {name: token, mountPath: /var/lib/gpupool, readOnly: true}
  volumes:
    - name: socket
      hostPath: {path: /run/gpupool, type: Directory}
    - name: token
      secret: {secretName: gpupool-example, defaultMode: 0440}
