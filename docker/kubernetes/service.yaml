# tools/manifests.py renders this from the chart. Change that, or add a patch.
# Headless, so that dns:gpupool.gpupool.svc.cluster.local:7411 stands for every ready daemon.
apiVersion: v1
kind: Service
metadata:
  name: gpupool
  namespace: gpupool
  labels: {app.kubernetes.io/name: gpupool}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gpupool}
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
    - {name: metrics, port: 7412, targetPort: metrics}
