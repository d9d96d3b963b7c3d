apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stepwell.name" . }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # Otherwise a server that is recovering or crashing would hold up a drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "stepwell.serverSelector" . | nindent 6 }}
