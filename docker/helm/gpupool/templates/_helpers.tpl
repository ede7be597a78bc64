{{/* Takes the root context and the object's name. */}}
{{- define "gpupool.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace }}
labels: {app.kubernetes.io/name: {{ index . 1 }}}
{{- end }}

{{- define "gpupool.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "gpupool.image" -}}
{{ .Values.image.repository }}:{{ include "gpupool.tag" . }}
{{- end }}

{{- define "gpupool.serviceName" -}}
gpupool.{{ .Release.Namespace }}.svc.{{ .Values.tls.clusterDomain }}
{{- end }}

{{/* What the three kinds of pod share, so that a node has all of them or none. */}}
{{- define "gpupool.placement" -}}
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- if .Values.gpuOperator.yieldToUpgrades }}
# Not a node selector, which would also empty the nodes that the operator has not labelled.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"]}]
        - matchExpressions: [{key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}]
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "gpupool.podSecurity" -}}
runAsNonRoot: {{ ne . 0 }}
runAsUser: {{ . }}
runAsGroup: 7411
fsGroup: 7411
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "gpupool.containerSecurity" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{/* An init container. */}}
{{- define "gpupool.ownFolder" -}}
# The kubelet makes a hostPath folder as root, and fsGroup does not apply to it.
- name: own-{{ .volume }}-folder
  image: {{ .image }}
  imagePullPolicy: {{ .pullPolicy }}
  command: [chown, "7411:7411", {{ .path }}]
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL], add: [CHOWN]}
  volumeMounts:
    - {name: {{ .volume }}, mountPath: {{ .path }}}
{{- end }}

{{/* The token in the Secret of this name, or a new one if there is no such Secret yet. */}}
{{- define "gpupool.token" -}}
{{- $secret := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{ dig "data" "token" "" $secret | b64dec | trim | default (randAlphaNum 48) }}
{{- end }}

{{/* Takes the name of an admission policy. */}}
{{- define "gpupool.enforce" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels: {app.kubernetes.io/name: gpupool-dra}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
