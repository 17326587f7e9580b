{{/* What all pods and containers share. It meets the `restricted` Pod Security Standard. */}}

{{- define "baton.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the values that hold a nodeSelector, tolerations and an affinity. */}}
{{- define "baton.scheduling" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.confined" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "baton.container" -}}
image: {{ include "baton.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A process that reads the model. Takes (list $ MORE_VARIABLES). */}}
{{- define "baton.modelEnv" -}}
{{- $ := first . -}}
- {name: HF_HOME, value: /cache/huggingface}
{{- with $.Values.model.tokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- range $name, $value := merge (dict) (last .) $.Values.env }}
- {name: {{ quote $name }}, value: {{ replace "$" "$$" $value | toJson }}}
{{- end }}
{{- end }}

{{- define "baton.cacheVolume" -}}
- {{ .Values.model.cache | default (dict "emptyDir" dict) | merge (dict "name" "cache") | toJson }}
{{- end }}

{{- define "baton.storeEnv" -}}
- {name: BATON_REDIS_URL, value: {{ include "baton.redisUrl" . | quote }}}
- name: BATON_REDIS_PASSWORD
  valueFrom: {secretKeyRef: {name: {{ include "baton.secret" (list . "redis") }}, key: password}}
{{- end }}
