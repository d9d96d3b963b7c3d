{{- if .Values.example.enabled }}
{{- $name := include "stepwell.name" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision has its own. It resumes the same model.
  name: {{ $name }}-example-{{ .Release.Revision }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ .Values.example.workers }}
  parallelism: {{ .Values.example.workers }}
  # A worker fails until the servers are up, and later carries on from where it was.
  backoffLimit: 100
  template:
    metadata:
      labels:
        {{- include "stepwell.labels" . | nindent 8 }}
        app.kubernetes.io/component: example
    spec:
      automountServiceAccountToken: false
      {{- include "stepwell.pod" . | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: worker
          {{- with .Values.example.image }}
          image: {{ print .repository ":" (.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          {{- include "stepwell.containerSecurity" . | nindent 10 }}
          env:
            - {name: STEPWELL_ADDRESS, value: {{ include "stepwell.address" . | quote }}}
            - {name: STEPWELL_CA, value: /secrets/worker/ca.crt}
            - {name: STEPWELL_TOKEN_FILE, value: /secrets/worker/token}
            - {name: WORLD_SIZE, value: {{ .Values.example.workers | quote }}}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources: {{ toJson .Values.example.resources }}
          volumeMounts:
            - {name: worker-secrets, mountPath: /secrets/worker, readOnly: true}
      volumes:
        - name: worker-secrets
          secret: {secretName: {{ $name }}-worker, defaultMode: 288} # 0440
{{- end }}
