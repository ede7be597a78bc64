{{- $dra := .Values.dra -}}
{{- if $dra.enabled -}}
{{- if not (.Capabilities.APIVersions.Has "resource.k8s.io/v1") }}
  {{- fail "claims need the API resource.k8s.io/v1 of Kubernetes 1.34. On an older cluster set dra.enabled=false, and with helm template add --api-versions resource.k8s.io/v1" }}
{{- end }}
{{- $usesNvml := and $dra.reportDirectUse (not .Values.simulate) -}}
{{- $folders := dict "registry" (print $dra.kubeletDir "/plugins_registry") "plugin" (print $dra.kubeletDir "/plugins/" $dra.driverName) "cdi" $dra.cdiDir -}}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $dra.deviceClassName }}
  labels: {app.kubernetes.io/name: gpupool-dra}
spec:
  selectors:
    - cel: {expression: 'device.driver == "{{ $dra.driverName }}"'}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpupool.metadata" (list . "gpupool-dra") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool-dra}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ $dra.maxUnavailable }}, maxSurge: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool-dra}
    spec:
      {{- include "gpupool.placement" . | nindent 6 }}
      serviceAccountName: gpupool-dra
      {{- if $usesNvml }}
      # NVML names processes by their ids on the node.
      hostPID: true
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- end }}
      # Root owns the kubelet's folders and that of the CDI files.
      securityContext: {{- include "gpupool.podSecurity" 0 | nindent 8 }}
      containers:
        - name: gpupool-dra
          image: {{ include "gpupool.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpupool-dra]
          args:
            - --node-name=$(NODE_NAME)
            - --driver-name={{ $dra.driverName }}
            - --kubelet-dir={{ $dra.kubeletDir }}
            - --cdi-dir={{ $dra.cdiDir }}
            - --gpu-cdi-kind={{ if not .Values.simulate }}{{ $dra.gpuCdiKind }}{{ end }}
            - --client-timeout={{ $dra.clientTimeout }}
            - --metrics=0.0.0.0:7413
            - --log-format=json
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUPOOL_TOKEN_FILE, value: /etc/gpupool-dra/token}
            {{- if $usesNvml }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 7413}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $dra.resources | nindent 12 }}
          securityContext: {{- include "gpupool.containerSecurity" . | nindent 12 }}
          # It tells the kubelet and the runtime these paths, so they are the same as the node's.
          volumeMounts:
            - {name: token, mountPath: /etc/gpupool-dra, readOnly: true}
            - {name: socket, mountPath: /run/gpupool, readOnly: true}
            {{- range $name, $path := $folders }}
            - {name: {{ $name }}, mountPath: {{ $path }}}
            {{- end }}
      volumes:
        - name: token
          secret: {secretName: {{ $dra.tokenSecret | default "gpupool-dra" }}, defaultMode: 0440}
        - name: socket
          hostPath: {path: /run/gpupool, type: DirectoryOrCreate}
        {{- range $name, $path := $folders }}
        - name: {{ $name }}
          {{- /* The kubelet makes its registry, so a wrong kubeletDir fails and is not created. */}}
          hostPath: {path: {{ $path }}, type: {{ eq $name "registry" | ternary "Directory" "DirectoryOrCreate" }}}
        {{- end }}
{{- end }}
