{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpupool
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson (.Values.podMonitor.labels | default dict) }}
spec:
  # The alerts expect the daemons' job to be named gpupool.
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [gpupool, gpupool-dra]}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # Unlike the pod's address, the node's name outlasts an upgrade.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpupool
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson (.Values.alerts.labels | default dict) }}
spec: {{- .Files.Get "grafana/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpupool-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson (.Values.dashboard.labels | default dict) }}
data:
  gpupool.json: {{ .Files.Get "grafana/dashboard.json" | toJson }}
{{- end }}
