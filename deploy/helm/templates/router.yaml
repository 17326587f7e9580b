{{- $labels := include "baton.labels" (list . "router") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{ $labels }}
spec:
  replicas: {{ int .Values.router.replicas }}
  progressDeadlineSeconds: 3600  # a router is ready once a worker has loaded the model
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        baton/settings: {{ list .Values.settings (include "baton.model" .) | toJson | sha256sum | trunc 12 | quote }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      {{- include "baton.scheduling" .Values | indent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "baton.stopSeconds" . }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ $labels }}}
      containers:
        - name: router
          {{- include "baton.container" . | nindent 10 }}
          securityContext: {{ include "baton.confined" . }}
          resources: {{ toJson .Values.router.resources }}
          command: [clusterctl, router, --config, /config/settings.yaml]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:  # the ports open once the controller has resolved the model
            httpGet: {path: /metrics, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until every node has stopped sending it connections
              exec: {command: [sleep, "5"]}
          env:
            - name: BATON_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: {{ include "baton.secret" (list . "adminKey") }}, key: key}}
            {{- include "baton.storeEnv" . | nindent 12 }}
            {{- include "baton.modelEnv" (list . dict) | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: keys, mountPath: /keys}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}-settings}}
        - {name: keys, secret: {secretName: {{ include "baton.secret" (list . "apiKeys") }}}}
        - {name: tmp, emptyDir: {}}
        {{- include "baton.cacheVolume" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ $labels }}
  annotations: {{ toJson .Values.router.service.annotations }}
spec:
  type: {{ .Values.router.service.type }}
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
