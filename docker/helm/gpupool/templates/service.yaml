# Headless, so that dns:{{ include "gpupool.serviceName" . }}:7411 stands for every ready daemon.
apiVersion: v1
kind: Service
metadata: {{- include "gpupool.metadata" (list . "gpupool") | nindent 2 }}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gpupool}
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
    - {name: metrics, port: 7412, targetPort: metrics}
