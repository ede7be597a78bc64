# The objects have fixed names and own fixed folders of each node, so a cluster has one release.

image:
  # Where you have pushed the image.
  repository: gpupool
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# Simulated GPUs for each node, in place of its real ones, such as [h100, "t4:4GiB"].
simulate: []

# Nodes opt in. One that no longer matches loses its pods, and with them all that gpupool held.
nodeSelector:
  gpupool/enabled: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
# Empty where NVIDIA's runtime is the default one.
runtimeClassName: nvidia

gpuOperator:
  # Leave a node while NVIDIA's GPU Operator, 26.7 or later, changes its driver or its MIG layout.
  yieldToUpgrades: false

daemon:
  # With OnDelete, a pod is replaced only when you delete it.
  updateStrategy: RollingUpdate
  maxUnavailable: 1
  # Do not start on a node whose memory no vault could keep, since an upgrade would lose it.
  requireKeeping: true
  # How long a daemon waits for its clients if its vault does not hold all its state.
  drainSeconds: 600
  # Each size is the flag of that name, and empty leaves the daemon's default.
  deviceMemory: ""
  cacheMemory: ""
  headroom: ""
  pinnedMemory: ""
  # No vault can keep these two heaps, so whoever used them would lose them in an upgrade.
  managedMemory: 0
  writeCombinedMemory: 0
  extraArgs: []
  # No limit: the right one depends on the number of GPUs.
  resources:
    requests: {cpu: 250m, memory: 1Gi}

vault:
  # How long it keeps a node's memory without a daemon: long enough to undo a bad upgrade.
  keep: 24h
  # Empty means image.tag. A new daemon needs no new vault.
  imageTag: ""
  # The memory that it keeps is charged to whoever touched it first.
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# The driver that lets pods claim memory. It needs Kubernetes 1.34 with DRAConsumableCapacity.
dra:
  enabled: true
  driverName: gpu.gpupool.io
  deviceClassName: gpupool
  kubeletDir: /var/lib/kubelet
  cdiDir: /var/run/cdi
  # The kind under which the nodes' CDI files list their GPUs. Empty gives pods no GPU.
  gpuCdiKind: nvidia.com/gpu
  # How long pods' calls wait for a daemon that is being replaced.
  clientTimeout: 2m
  # Report what pods take through CUDA itself. For that, the driver sees the node's processes.
  reportDirectUse: true
  # A Secret whose key "token" is that of the tenant dra. Empty has the chart make one.
  tokenSecret: ""
  maxUnavailable: 1
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# Tenants for clients without a claim. Running daemons take up a change.
#   vision: {tokenSha256: [HASH], role: user, quota: 40GiB, map: true}
# Unless there is one named admin, the chart adds it, with its token in the Secret gpupool-admin.
tenants: {}
# In place of tenants: a Secret whose key gpupoold.ini is the daemon's whole config.
configSecret: ""

# The daemon's certificate. With neither a Secret nor an issuer, the chart makes one.
tls:
  # A Secret with tls.crt and tls.key.
  secret: ""
  # An issuer of cert-manager, such as {name: internal, kind: ClusterIssuer}.
  issuerRef: {}
  clusterDomain: cluster.local
  # DNS names besides the Service's.
  extraNames: []

networkPolicy:
  enabled: true

# Each is off unless enabled. The first two need the Prometheus Operator, and the labels that it
# selects by. The dashboard is a ConfigMap for Grafana's sidecar.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
