# tools/manifests.py renders this from the chart. Change that, or add a patch.
# The vault keeps a node's memory while the daemon's pod is replaced, so it has a pod of its own.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpupool-vault
  namespace: gpupool
  labels: {app.kubernetes.io/name: gpupool-vault}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool-vault}
  # A node whose vault and daemon are replaced together loses everything.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool-vault}
    spec:
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        gpupool/enabled: "true"
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      # It needs no runtime class and no GPU: the daemon hands it open descriptors.
      automountServiceAccountToken: false
      # It takes only a daemon of its own user.
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        runAsGroup: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath folder as root, and fsGroup does not apply to it.
        - name: own-vault-folder
          image: gpupool:0.2.0
          imagePullPolicy: IfNotPresent
          command: [chown, "7411:7411", /run/gpupool-vault]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: vault, mountPath: /run/gpupool-vault}
      containers:
        - name: gpupool-vault
          image: gpupool:0.2.0
          imagePullPolicy: IfNotPresent
          command: [gpupool-vault]
          args:
            - --listen=unix:/run/gpupool-vault/vault.sock
            - --keep=24h
            - --log-format=json
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: vault, mountPath: /run/gpupool-vault}
      volumes:
        # Not in /run/gpupool, which clients' pods mount.
        - name: vault
          hostPath: {path: /run/gpupool-vault, type: DirectoryOrCreate}
