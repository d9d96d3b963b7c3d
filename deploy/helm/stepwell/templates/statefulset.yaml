{{- $name := include "stepwell.name" . }}
{{- $sharded := gt (int .Values.shards) 1 }}
{{- /* A selector cannot change, so with the number of shards in it the API server refuses
another, even from tools in which lookup finds nothing. */}}
{{- $selector := include "stepwell.serverSelector" . | fromYaml | merge (dict "stepwell/shards" (toString .Values.shards)) }}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $installed := dig "annotations" "stepwell/shards" $.Values.shards .metadata }}
{{- if ne (int $installed) (int $.Values.shards) }}
{{- fail (printf "shards is fixed at %v; to reshard, install another release and use `stepwell copy`" $installed) }}
{{- end }}
{{- /* The one that chart 0.1 made lacks the number, and has to stay so. */}}
{{- $selector = .spec.selector.matchLabels }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "stepwell.labels" . | nindent 4 }}
  annotations:
    stepwell/shards: {{ .Values.shards | quote }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.shards }}
  podManagementPolicy: Parallel
  updateStrategy:
    # Shards must all run the same release, which a rolling update would break.
    type: {{ $sharded | ternary "OnDelete" "RollingUpdate" }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $selector | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "stepwell.pod" . | nindent 6 }}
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
      containers:
        - name: server
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- include "stepwell.containerSecurity" . | nindent 10 }}
          args:
            # Each takes both IPv4 and IPv6: gRPC does so on 0.0.0.0, but HTTP only on [::].
            - --listen=0.0.0.0:7450
            - --admin=[::]:7451
            - --data-dir=/var/lib/stepwell
            - --tls-cert=/secrets/server/tls.crt
            - --tls-key=/secrets/server/tls.key
            - --tokens=/secrets/server/tokens
            {{- if $sharded }}
            - --tls-peer-ca=/secrets/server/ca.crt
            - --cluster={{ include "stepwell.cluster" . }}
            - --shard=$(POD_INDEX)
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            {{- /* Helm reads numbers as floats, and would print a large one with an exponent. */}}
            - {{ printf "--%s=%v" $flag (kindIs "float64" $value | ternary (toJson $value) $value) | quote }}
            {{- end }}
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            # For `kubectl exec POD -- stepwell status`.
            - {name: STEPWELL_CA, value: /secrets/admin/ca.crt}
            - {name: STEPWELL_TOKEN_FILE, value: /secrets/admin/token}
            - {name: STEPWELL_ADDRESS, value: {{ include "stepwell.address" . | quote }}}
          ports:
            - {name: grpc, containerPort: 7450}
            - {name: admin, containerPort: 7451}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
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
      volumes:
        # For `stepwell export -` and `import -`, which would otherwise take the server's memory.
        - {name: scratch, emptyDir: {}}
        - name: server-secrets
          secret: {secretName: {{ $name }}-server, defaultMode: 288} # 0440
        - name: admin-secrets
          secret: {secretName: {{ $name }}-admin, defaultMode: 288}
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
