apiVersion: v2
name: gpupool
description: Leased GPU memory, which Kubernetes schedules by the byte
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [gpu, cuda, dra]
