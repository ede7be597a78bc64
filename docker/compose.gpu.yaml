# Laid over compose.yaml, gives the daemon every GPU. It needs the NVIDIA Container Toolkit.
services:
  gpupool:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
