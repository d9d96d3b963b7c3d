apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stepwell.name" . }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "stepwell.serverSelector" . | nindent 6 }}
