apiVersion: v1
kind: Service
metadata:
  name: {{ include "stepwell.name" . }}
  labels:
    {{- include "stepwell.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
spec:
  clusterIP: None
  # A shard's name resolves while it recovers, so nobody caches its absence.
  publishNotReadyAddresses: true
  selector: {{- include "stepwell.serverSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7450, targetPort: grpc}
    - {name: admin, port: 7451, targetPort: admin}
