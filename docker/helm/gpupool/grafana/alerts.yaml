# Prometheus alerting rules. GpupoolDown expects the scrape job to be named gpupool.
groups:
  - name: gpupool
    rules:
      - alert: GpupoolDown
        expr: up{job="gpupool"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gpupoold at {{ $labels.instance }} does not answer."
      - alert: GpupoolDeviceUnavailable
        expr: gpupool_device_up == 0
        labels: {severity: critical}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} is unavailable. gpupool devices says why."
      - alert: GpupoolStateNotInVault
        expr: gpupool_vault_holds_all == 0 and gpupool_vault_configured == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A restart of gpupoold at {{ $labels.instance }} would lose state, although it has a vault. gpupool doctor says why."
      - alert: GpupoolOutOfMemory
        expr: increase(gpupool_num_oom_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Device {{ $labels.device }} of {{ $labels.instance }} refused allocations on its {{ $labels.heap }} heap. gpupool events says who held it."
      - alert: GpupoolAlmostFull
        expr: gpupool_available_bytes / gpupool_heap_total_bytes < 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Under 5% of the {{ $labels.heap }} heap of device {{ $labels.device }} of {{ $labels.instance }} is available."
      - alert: GpupoolLeasesExpiring
        expr: increase(gpupool_leases_expired_total[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} keep dying or losing touch. gpupool events says which."
      - alert: GpupoolJobOverrun
        expr: increase(gpupool_num_overruns_total[10m]) > 0 or gpupool_overrun_bytes > 0
        labels: {severity: warning}
        annotations:
          summary: "A job uses more of device {{ $labels.device }} of {{ $labels.instance }} than it reserved. gpupool events says which."
      - alert: GpupoolClaimsNotRestored
        expr: gpupool_dra_unrestored_claims > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.instance }} have claims without a reservation. The log of gpupool-dra says why."
