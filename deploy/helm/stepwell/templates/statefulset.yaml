{{- $name := include "stepwell.name" . }}
{{- $sharded := gt (int .Values.shards) 1 }}
{{- $sets := include "stepwell.sets" . | splitList "," }}
{{- $copied := gt (len $sets) 1 }}
{{- $domain := include "stepwell.domain" . }}
{{- $backup := .Values.backup | default dict }}
{{- /* A selector cannot change. With the number of shards in it, the API server refuses another
number, even from tools in which lookup finds nothing. */}}
{{- $selector := include "stepwell.serverSelector" . | fromYaml | merge (dict "stepwell/shards" (toString .Values.shards)) }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $installed := dig "annotations" "stepwell/shards" $.Values.shards .metadata }}
{{- if ne (int $installed) (int $.Values.shards) }}
{{- fail (printf "shards is fixed at %v; to reshard, install another release and use `stepwell copy`" $installed) }}
{{- end }}
{{- /* A StatefulSet from chart 0.1 has no number in its selector, and must keep that selector. */}}
{{- $selector = .spec.selector.matchLabels }}
{{- end }}
{{- /* Each copy has a StatefulSet, so that a pod's index is its shard, and a new copy moves no volume. */}}
{{- range $copy, $set := $sets }}
{{- with $ }}
{{- $restores := and (not $copy) (.Values.restore).from }}
{{- if $copy }}
{{- $selector = include "stepwell.serverSelector" . | fromYaml | merge (dict "stepwell/copy" $set) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $set }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
  annotations:
    stepwell/shards: {{ .Values.shards | quote }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.shards }}
  podManagementPolicy: Parallel
  updateStrategy:
    # Shards must all run the same release, which a rolling update would break.
    {{- /* It would also restart every copy at once. */}}
    type: {{ or $sharded $copied | ternary "OnDelete" "RollingUpdate" }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $selector | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: {{ $copied }}
      {{- include "stepwell.pod" . | nindent 6 }}
      {{- if $copied }}
      serviceAccountName: {{ $name }}
      {{- end }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "stepwell.serverSelector" . | nindent 14 }}
        {{- if and $copied (ne .Values.spreadCopiesBy "") }}
        # With as many domains as copies, a skew of 1 means one copy of a shard in each at most.
        - topologyKey: {{ .Values.spreadCopiesBy | quote }}
          maxSkew: 1
          minDomains: {{ len $sets }}
          whenUnsatisfiable: DoNotSchedule
          matchLabelKeys: [apps.kubernetes.io/pod-index]
          labelSelector:
            matchLabels: {{- include "stepwell.serverSelector" . | nindent 14 }}
        {{- end }}
      {{- if $copy }}
      initContainers:
        - name: await-primary
          {{- include "stepwell.serverImage" . | nindent 10 }}
          command: [bash, -c, {{ .Files.Get "files/await-primary" | replace "$" "$$" | toJson }}, await-primary]
          args:
            - /var/lib/stepwell
            {{- range without $sets $set }}
            - {{ . }}-$(POD_INDEX).{{ $domain }}:7451
            {{- end }}
          env: {{- include "stepwell.podIndex" . | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/stepwell, readOnly: true}
      {{- end }}
      containers:
        - name: server
          {{- include "stepwell.serverImage" . | nindent 10 }}
          args:
            # Each takes both IPv4 and IPv6: gRPC does so on 0.0.0.0, but HTTP only on [::].
            - --listen=0.0.0.0:7450
            - --admin=[::]:7451
            - --data-dir=/var/lib/stepwell
            - --tls-cert=/secrets/server/tls.crt
            - --tls-key=/secrets/server/tls.key
            - --tokens=/secrets/server/tokens
            {{- if or $sharded $copied }}
            - --tls-peer-ca=/secrets/server/ca.crt
            {{- end }}
            {{- if $sharded }}
            - --cluster={{ include "stepwell.cluster" . }}
            - --shard=$(POD_INDEX)
            {{- end }}
            {{- if $copied }}
            - --arbiter=k8s://{{ .Release.Namespace }}/{{ $name }}
            - --advertise={{ $set }}-$(POD_INDEX).{{ $domain }}:7450
            - --min-copies={{ .Values.minCopies }}
            {{- end }}
            {{- if $backup.to }}
            - {{ print "--backup-to=" $backup.to | replace "$" "$$" | quote }}
            - {{ print "--backup-every=" $backup.every | quote }}
            - --keep-backups={{ int $backup.keep }}
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            {{- /* Helm reads numbers as floats, and would print a large one with an exponent. */}}
            - {{ printf "--%s=%v" $flag (kindIs "float64" $value | ternary (toJson $value) $value) | quote }}
            {{- end }}
          env:
            {{- include "stepwell.podIndex" . | nindent 12 }}
            # For `kubectl exec POD -- stepwell status`.
            - {name: STEPWELL_CA, value: /secrets/admin/ca.crt}
            - {name: STEPWELL_TOKEN_FILE, value: /secrets/admin/token}
            - {name: STEPWELL_ADDRESS, value: {{ include "stepwell.address" . | quote }}}
          {{- if or $backup.credentialsSecret $restores }}
          envFrom:
            {{- with $backup.credentialsSecret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
            {{- if $restores }}
            - configMapRef: {name: {{ $name }}-restore, optional: true}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7450}
            - {name: admin, containerPort: 7451}
          startupProbe:
            {{- /* Catching up and restoring take as long as they take, and a restart would begin them again. */}}
            httpGet: {path: {{ or $copied (not (empty $restores)) | ternary "/healthz" "/readyz" }}, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/stepwell}
            - {name: scratch, mountPath: /tmp}
            - {name: server-secrets, mountPath: /secrets/server, readOnly: true}
            - {name: admin-secrets, mountPath: /secrets/admin, readOnly: true}
            {{- if $backup.claim }}
            - {name: backups, mountPath: /backups}
            {{- end }}
      volumes:
        # For `stepwell export -` and `import -`, which would otherwise take the server's memory.
        - {name: scratch, emptyDir: {}}
        - name: server-secrets
          secret: {secretName: {{ $name }}-server, defaultMode: 288} # 0440
        - name: admin-secrets
          secret: {secretName: {{ $name }}-admin, defaultMode: 288}
        {{- with $backup.claim }}
        - name: backups
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size }}
{{- end }}
{{- end }}
