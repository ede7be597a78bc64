# tools/manifests.py renders this from the chart. Change that, or add a patch.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpupool
  namespace: gpupool
  labels: {app.kubernetes.io/name: gpupool}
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
metadata:
  name: gpupool-vault
  namespace: gpupool
  labels: {app.kubernetes.io/name: gpupool-vault}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpupool-vault}
  policyTypes: [Ingress, Egress]
