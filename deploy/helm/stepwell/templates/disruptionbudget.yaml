{{- $copies := int (include "stepwell.copies" .) }}
{{- $allowed := .Values.disruptionBudget.maxUnavailable }}
{{- if eq $copies 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stepwell.name" . }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ $allowed }}
  # Otherwise a server that is recovering or crashing would hold up a drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "stepwell.serverSelector" . | nindent 6 }}
{{- else }}
{{- if hasSuffix "%" (toString $allowed) }}
{{- $allowed = div (add (mul (trimSuffix "%" $allowed) $copies) 99) 100 }}
{{- end }}
{{- range until (int .Values.shards) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stepwell.name" $ }}-shard-{{ . }}
  labels: {{- include "stepwell.labels" $ | nindent 4 }}
spec:
  # A copy is ready only while it is in sync. Kubernetes would take maxUnavailable from the sizes of
  # the StatefulSets, which count every shard.
  minAvailable: {{ max 1 (sub $copies $allowed) }}
  # If none is ready, one of them still has the only copy of the latest steps.
  unhealthyPodEvictionPolicy: IfHealthyBudget
  selector:
    matchLabels:
      {{- include "stepwell.serverSelector" $ | nindent 6 }}
      apps.kubernetes.io/pod-index: {{ quote . }}
{{- end }}
{{- end }}
