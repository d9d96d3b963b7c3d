{{/* Short enough for the suffixes that Kubernetes adds in labels of 63 characters. */}}
{{- define "stepwell.name" -}}
{{- contains "stepwell" .Release.Name | ternary .Release.Name (print .Release.Name "-stepwell") | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* Each shard is a host in this domain. */}}
{{- define "stepwell.domain" -}}
{{ include "stepwell.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* 1 where an upgrade reuses the values of a chart that had no copies. */}}
{{- define "stepwell.copies" -}}
{{ .Values.copies | default 1 }}
{{- end }}

{{/* The StatefulSet of one copy of every shard, given the chart's context and the copy's index. */}}
{{- define "stepwell.set" -}}
{{ include "stepwell.name" (first .) }}{{ index (list "" "-b" "-c" "-d" "-e" "-f") (last .) }}
{{- end }}

{{/* Every copy's StatefulSet, with commas between them. */}}
{{- define "stepwell.sets" -}}
{{- range until (int (include "stepwell.copies" .)) -}}
{{ if . }},{{ end }}{{ include "stepwell.set" (list $ .) }}
{{- end -}}
{{- end }}

{{/* The address of every shard's first copy, with commas between them. */}}
{{- define "stepwell.cluster" -}}
{{- range until (int .Values.shards) -}}
{{ if . }},{{ end }}{{ include "stepwell.name" $ }}-{{ . }}.{{ include "stepwell.domain" $ }}:7450
{{- end -}}
{{- end }}

{{/* For clients: every copy of the lead. */}}
{{- define "stepwell.address" -}}
{{- range $copy, $set := include "stepwell.sets" . | splitList "," -}}
{{ if $copy }},{{ end }}{{ $set }}-0.{{ include "stepwell.domain" $ }}:7450
{{- end -}}
{{- end }}

{{- define "stepwell.serverSelector" -}}
app.kubernetes.io/name: stepwell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{- define "stepwell.labels" -}}
app.kubernetes.io/name: stepwell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* With stepwell.containerSecurity, it meets the "restricted" Pod Security Standard. */}}
{{- define "stepwell.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "stepwell.serverImage" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "stepwell.containerSecurity" . }}
{{- end }}

{{- define "stepwell.podIndex" -}}
- name: POD_INDEX
  valueFrom:
    fieldRef:
      fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
{{- end }}

{{- define "stepwell.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
