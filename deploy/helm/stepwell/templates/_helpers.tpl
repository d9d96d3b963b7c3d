{{/* Short enough for the suffixes that Kubernetes adds in labels of 63 characters. */}}
{{- define "stepwell.name" -}}
{{- contains "stepwell" .Release.Name | ternary .Release.Name (print .Release.Name "-stepwell") | trunc 45 | trimSuffix "-" -}}
{{- end }}

{{/* Each shard is a host in this domain. */}}
{{- define "stepwell.domain" -}}
{{ include "stepwell.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* Every shard's address, with commas between them. */}}
{{- define "stepwell.cluster" -}}
{{- range until (int .Values.shards) -}}
{{ if . }},{{ end }}{{ include "stepwell.name" $ }}-{{ . }}.{{ include "stepwell.domain" $ }}:7450
{{- end -}}
{{- end }}

{{- define "stepwell.address" -}}
{{ include "stepwell.cluster" . | splitList "," | first }}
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
automountServiceAccountToken: false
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

{{- define "stepwell.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
