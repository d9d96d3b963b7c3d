{{- /* Refuses values that cannot work, and changes to the number of copies that would lose steps. */}}
{{- $name := include "stepwell.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $sets := include "stepwell.sets" . | splitList "," }}
{{- $copies := len $sets }}

{{- if gt (int .Values.minCopies) $copies }}
{{- fail (printf "minCopies is %v, but copies is only %d" .Values.minCopies $copies) }}
{{- end }}
{{- range list (.Values.backup).to (.Values.restore).from }}
{{- if and (hasPrefix "/" (default "" .)) (not ($.Values.backup).claim) }}
{{- fail (printf "%s is a folder, so set backup.claim" .) }}
{{- end }}
{{- end }}
{{- if and (.Values.restore).backup (not .Values.restore.from) }}
{{- fail "restore.backup needs restore.from" }}
{{- end }}
{{- if and (or (gt $copies 1) (.Values.backup).to) (not (and .Values.minCopies (.Values.backup).every)) }}
{{- fail "the release's values are from an older chart; use --reset-then-reuse-values" }}
{{- end }}

{{- $restoring := and (.Values.restore).from (not (lookup "apps/v1" "StatefulSet" $namespace $name)) }}
{{- $dropped := lookup "apps/v1" "StatefulSet" $namespace (include "stepwell.set" (list . $copies)) }}
{{- range $shard := until (int .Values.shards) }}
{{- $lease := printf "%s-%d" $name $shard }}
{{- if and (gt $copies 1) $restoring (lookup "coordination.k8s.io/v1" "Lease" $namespace $lease) }}
{{- fail (printf "Lease %s is left from an earlier release; to restore, delete it and that release's claims" $lease) }}
{{- end }}

{{- if and $dropped (lookup "coordination.k8s.io/v1" "Lease" $namespace $lease) }}
{{- if eq $copies 1 }}
{{- fail "copies cannot go back to 1, as a copy does not start without its arbiter; install another release and use `stepwell copy`" }}
{{- end }}
{{- $kept := false }}
{{- range $sets }}
{{- $pod := lookup "v1" "Pod" $namespace (printf "%s-%d" . $shard) }}
{{- range dig "status" "conditions" list $pod }}
{{- $kept = or $kept (and (eq .type "Ready") (eq .status "True")) }}
{{- end }}
{{- end }}
{{- if not $kept }}
{{- fail (printf "copies cannot be lowered to %d: no copy of shard %d that would be left is ready" $copies $shard) }}
{{- end }}
{{- end }}
{{- end }}
