{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpupool.metadata" (list . "gpupool") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpupool}
  # There is no egress rule, since the daemon opens no connection.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {gpupool/client: "true"}
      ports:
        - port: grpc
    # The metrics ask for no identity, and show tenants' names and usage.
    - from:
        - namespaceSelector:
            matchLabels: {gpupool/scraper: "true"}
      ports:
        - port: metrics
---
# The vault uses no network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpupool.metadata" (list . "gpupool-vault") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpupool-vault}
  policyTypes: [Ingress, Egress]
{{- if .Values.dra.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpupool.metadata" (list . "gpupool-dra") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpupool-dra}
  # Egress stays open, since no selector can name the API server.
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {gpupool/scraper: "true"}
      ports:
        - port: metrics
{{- end }}
{{- end }}
