{{- $image := printf "%s:%s" .Values.image.repository (.Values.vault.imageTag | default (include "gpupool.tag" .)) -}}
# The vault keeps a node's memory while the daemon's pod is replaced, so it has a pod of its own.
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpupool.metadata" (list . "gpupool-vault") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool-vault}
  # A node whose vault and daemon are replaced together loses everything.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool-vault}
    spec:
      {{- include "gpupool.placement" . | nindent 6 }}
      # It needs no runtime class and no GPU: the daemon hands it open descriptors.
      automountServiceAccountToken: false
      # It takes only a daemon of its own user.
      securityContext: {{- include "gpupool.podSecurity" 7411 | nindent 8 }}
      initContainers:
        {{- include "gpupool.ownFolder" (dict "volume" "vault" "path" "/run/gpupool-vault" "image" $image "pullPolicy" .Values.image.pullPolicy) | nindent 8 }}
      containers:
        - name: gpupool-vault
          image: {{ $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpupool-vault]
          args:
            - --listen=unix:/run/gpupool-vault/vault.sock
            - --keep={{ .Values.vault.keep }}
            - --log-format=json
          resources: {{- toYaml .Values.vault.resources | nindent 12 }}
          securityContext: {{- include "gpupool.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: vault, mountPath: /run/gpupool-vault}
      volumes:
        # Not in /run/gpupool, which clients' pods mount.
        - name: vault
          hostPath: {path: /run/gpupool-vault, type: DirectoryOrCreate}
