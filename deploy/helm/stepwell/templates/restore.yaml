{{- if (.Values.restore).from }}
# These are variables and not arguments, so a container that restarts after this ConfigMap is gone
# does not try to restore again.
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
