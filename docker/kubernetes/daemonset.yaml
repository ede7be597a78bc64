# tools/manifests.py renders this from the chart. Change that, or add a patch.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpupool
  namespace: gpupool
  labels: {app.kubernetes.io/name: gpupool}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool}
  updateStrategy:
    type: RollingUpdate
    # No surge, since a node's socket and its vault take one daemon at a time.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # A daemon that fails soon after its start stops the rollout at its node.
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool}
    spec:
      enableServiceLinks: false
      priorityClassName: system-node-critical
      nodeSelector:
        gpupool/enabled: "true"
      tolerations:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      # At least 10 s more than --drain-timeout.
      terminationGracePeriodSeconds: 630
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        runAsGroup: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a hostPath folder as root, and fsGroup does not apply to it.
        - name: own-socket-folder
          image: gpupool:0.2.0
          imagePullPolicy: IfNotPresent
          command: [chown, "7411:7411", /run/gpupool]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/gpupool}
      containers:
        - name: gpupoold
          image: gpupool:0.2.0
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/gpupool/gpupoold.ini
            - --tls-cert=/etc/gpupool-tls/tls.crt
            - --tls-key=/etc/gpupool-tls/tls.key
            - --listen=unix:/run/gpupool/gpupool.sock
            - --listen=0.0.0.0:7411
            - --metrics=0.0.0.0:7412
            # With auto, a pod that got no driver would quietly serve host memory.
            - --backend=cuda
            - --vault=unix:/run/gpupool-vault/vault.sock
            # Or the next upgrade would lose all that was on a GPU that no vault can keep.
            - --require-keeping
            # Only a daemon whose state is not all in the vault drains.
            - --drain-timeout=600s
            - --log-format=json
            - --node-name=$(NODE_NAME)
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            # Asking for nvidia.com/gpu instead would keep every other pod off those GPUs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: metrics, containerPort: 7412}
          # HTTP, since the kubelet's gRPC probe does not speak TLS. The first two run every second,
          # because clients wait for a replaced pod, and the Service names it only once it is ready.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 250m
              memory: 1Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/gpupool, readOnly: true}
            - {name: tls, mountPath: /etc/gpupool-tls, readOnly: true}
            - {name: socket, mountPath: /run/gpupool}
            - {name: vault, mountPath: /run/gpupool-vault, readOnly: true}
      volumes:
        - name: config
          secret: {secretName: gpupool, defaultMode: 0440}
        - name: tls
          secret: {secretName: gpupool, defaultMode: 0440}
        - name: socket
          hostPath: {path: /run/gpupool, type: DirectoryOrCreate}
        - name: vault
          hostPath: {path: /run/gpupool-vault, type: DirectoryOrCreate}
