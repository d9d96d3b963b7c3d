{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "stepwell.name" . }}
  labels: {{- include "stepwell.labels" . | fromYaml | merge (deepCopy .Values.serviceMonitor.labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "stepwell.serverSelector" . | nindent 6 }}
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # The series that name a model need a token, which is taken only over HTTPS.
      scheme: https
      authorization:
        credentials: {name: {{ include "stepwell.name" . }}-metrics, key: token}
      tlsConfig:
        # Pods are scraped by address, and all have the one certificate.
        serverName: {{ include "stepwell.address" . | splitList "," | first | trimSuffix ":7450" | quote }}
        ca:
          secret: {name: {{ include "stepwell.name" . }}-metrics, key: ca.crt}
{{- end }}
