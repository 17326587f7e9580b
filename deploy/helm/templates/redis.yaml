{{- if not .Values.redis.url }}
{{- $labels := include "baton.labels" (list . "redis") }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-redis
  labels: {{ $labels }}
spec:
  serviceName: {{ .Release.Name }}-redis
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}  # a new install starts afresh
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.scheduling" .Values | indent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          securityContext: {{ include "baton.confined" . }}
          resources: {{ toJson .Values.redis.resources }}
          command: [redis-server, --dir, /data, --appendonly, "yes", --requirepass, $(REDISCLI_AUTH)]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 5
            timeoutSeconds: 5
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: {{ include "baton.secret" (list . "redis") }}, key: password}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.redis.storage }}}}
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-redis
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: redis, port: 6379}
{{- else if not .Values.secrets.redis.existingSecret }}
{{- fail "redis.url needs secrets.redis.existingSecret, a Secret with its `password`." }}
{{- end }}
