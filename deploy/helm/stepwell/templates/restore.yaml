{{- if (.Values.restore).from }}
# These are not arguments, so that a container which restarts once this is gone does not have them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stepwell.name" . }}-restore
  labels: {{- include "stepwell.labels" . | nindent 4 }}
data:
  STEPWELL_RESTORE_FROM: {{ quote .Values.restore.from }}
  {{- with .Values.restore.backup }}
  STEPWELL_RESTORE_BACKUP: {{ quote . }}
  {{- end }}
{{- end }}
