{{- if .Values.secrets.generate }}
{{- $name := include "stepwell.name" . }}
{{- $kept := dict }}
{{- range list "server" "worker" "admin" "metrics" }}
{{- $_ := set $kept . ((lookup "v1" "Secret" $.Release.Namespace (print $name "-" .)).data | default dict) }}
{{- end }}

{{- /* An upgrade keeps what is there. If a client's Secret is gone, its token is replaced. */}}
{{- $server := $kept.server }}
{{- if not $server }}
{{- $domain := include "stepwell.domain" . }}
{{- $hosts := concat (list (print "*." $domain) $domain $name "localhost") .Values.secrets.extraHosts }}
{{- $ca := genCA "Stepwell CA" 3650 }}
{{- $cert := genSignedCert "stepwell" (list "127.0.0.1") $hosts 3650 $ca }}
{{- $server = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
{{- $worker := $kept.worker.token | default (randAlphaNum 40 | b64enc) }}
{{- $admin := $kept.admin.token | default (randAlphaNum 40 | b64enc) }}
{{- if not (and $server.tokens $kept.worker.token $kept.admin.token) }}
{{- $tokens := printf "%s write\n%s admin\n%s peer\n" (b64dec $worker) (b64dec $admin) (randAlphaNum 40) }}
{{- $_ := set $server "tokens" (b64enc $tokens) }}
{{- end }}

{{- /* Only the metrics token's line changes, so a release gains that token without a restart. */}}
{{- $metrics := $kept.metrics.token | default (randAlphaNum 40 | b64enc) }}
{{- if not (contains (b64dec $metrics) (b64dec $server.tokens)) }}
{{- $others := regexReplaceAll "(?m)^.* # Prometheus$" (b64dec $server.tokens) "" | trim }}
{{- $_ := set $server "tokens" (printf "%s\n%s read # Prometheus\n" $others (b64dec $metrics) | b64enc) }}
{{- end }}

{{- $ca := get $server "ca.crt" }}
{{- range $role, $data := dict "server" $server "worker" (dict "ca.crt" $ca "token" $worker) "admin" (dict "ca.crt" $ca "token" $admin) "metrics" (dict "ca.crt" $ca "token" $metrics) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "stepwell.labels" $ | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
