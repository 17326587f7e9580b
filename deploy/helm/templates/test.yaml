apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels: {{ include "baton.labels" (list . "test") }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "baton.pod" . | nindent 2 }}
  {{- include "baton.scheduling" .Values | indent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "baton.container" . | nindent 6 }}
      securityContext: {{ include "baton.confined" . }}
      command: [bash, -ec]
      args:
        - |
          export BATON_API_KEY=$(sed '1s/^\xef\xbb\xbf//' /keys/keys | grep -m1 '^\s*[^#[:space:]]' | tr -d '\r')
          clusterctl generate "Once upon a time" --max-tokens 16
          clusterctl doctor
      env:
        - {name: BATON_ADDRESS, value: "{{ .Release.Name }}:50051"}
        - name: BATON_ADMIN_KEY
          valueFrom: {secretKeyRef: {name: {{ include "baton.secret" (list . "adminKey") }}, key: key}}
      volumeMounts:
        - {name: keys, mountPath: /keys}
  volumes:
    - {name: keys, secret: {secretName: {{ include "baton.secret" (list . "apiKeys") }}}}
