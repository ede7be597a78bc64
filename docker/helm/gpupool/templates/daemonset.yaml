{{- $daemon := .Values.daemon -}}
{{- $image := include "gpupool.image" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpupool.metadata" (list . "gpupool") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool}
  updateStrategy:
    type: {{ $daemon.updateStrategy }}
    # No surge, since a node's socket and its vault take one daemon at a time.
    rollingUpdate: {maxUnavailable: {{ $daemon.maxUnavailable }}, maxSurge: 0}
  # A daemon that fails soon after its start stops the rollout at its node.
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool}
    spec:
      {{- include "gpupool.placement" . | nindent 6 }}
      {{- if and .Values.runtimeClassName (not .Values.simulate) }}
      runtimeClassName: {{ .Values.runtimeClassName }}
      {{- end }}
      automountServiceAccountToken: false
      # At least 10 s more than --drain-timeout.
      terminationGracePeriodSeconds: {{ add $daemon.drainSeconds 30 }}
      securityContext: {{- include "gpupool.podSecurity" 7411 | nindent 8 }}
      initContainers:
        {{- include "gpupool.ownFolder" (dict "volume" "socket" "path" "/run/gpupool" "image" $image "pullPolicy" .Values.image.pullPolicy) | nindent 8 }}
        {{- if .Values.simulate }}
        {{- include "gpupool.ownFolder" (dict "volume" "vault" "path" "/run/gpupool-vault" "image" $image "pullPolicy" .Values.image.pullPolicy) | nindent 8 }}
        {{- end }}
      containers:
        - name: gpupoold
          image: {{ $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- /* What needs a restart is a flag, so that a change to it replaces the pods. */}}
          args:
            - --config=/etc/gpupool/gpupoold.ini
            - --tls-cert=/etc/gpupool-tls/tls.crt
            - --tls-key=/etc/gpupool-tls/tls.key
            - --listen=unix:/run/gpupool/gpupool.sock
            - --listen=0.0.0.0:7411
            - --metrics=0.0.0.0:7412
            # With auto, a pod that got no driver would quietly serve host memory.
            - --backend=cuda
            {{- with .Values.simulate }}
            - {{ printf "--simulate=%s" (join "," .) | quote }}
            {{- end }}
            - --vault=unix:/run/gpupool-vault/vault.sock
            {{- if $daemon.requireKeeping }}
            # Or the next upgrade would lose all that was on a GPU that no vault can keep.
            - --require-keeping
            {{- end }}
            # Only a daemon whose state is not all in the vault drains.
            - --drain-timeout={{ int $daemon.drainSeconds }}s
            - --log-format=json
            - --node-name=$(NODE_NAME)
            {{- range $key, $size := pick $daemon "deviceMemory" "cacheMemory" "headroom" "pinnedMemory" "managedMemory" "writeCombinedMemory" }}
            {{- if toString $size }}
            - --{{ kebabcase $key }}={{ $size }}
            {{- end }}
            {{- end }}
            {{- range $daemon.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if not (or .Values.simulate (dig "resources" "limits" "nvidia.com/gpu" 0 $daemon)) }}
            # Asking for nvidia.com/gpu instead would keep every other pod off those GPUs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- end }}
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
          resources: {{- toYaml $daemon.resources | nindent 12 }}
          securityContext: {{- include "gpupool.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpupool, readOnly: true}
            - {name: tls, mountPath: /etc/gpupool-tls, readOnly: true}
            - {name: socket, mountPath: /run/gpupool}
            - {name: vault, mountPath: /run/gpupool-vault, readOnly: {{ not .Values.simulate }}}
      volumes:
        - name: config
          secret: {secretName: {{ .Values.configSecret | default "gpupool-config" }}, defaultMode: 0440}
        - name: tls
          secret: {secretName: {{ .Values.tls.secret | default "gpupool-tls" }}, defaultMode: 0440}
        - name: socket
          hostPath: {path: /run/gpupool, type: DirectoryOrCreate}
        - name: vault
          hostPath: {path: /run/gpupool-vault, type: DirectoryOrCreate}
