{{- define "baton.chartSettings" -}}
model: {{ include "baton.model" . | quote }}
prefill: {{ int .Values.pools.prefill }}
decode: {{ int .Values.pools.decode }}
cluster_name: "{{ .Release.Namespace }}.{{ .Release.Name }}"
host: 0.0.0.0
access: {api_keys_file: /keys/keys}
engine: {device: {{ .Values.device }}}
transfer: {backend: {{ quote .Values.kvTransfer.backend }}}
node:
  folder: /tmp/baton
  log_path: /proc/1/fd/1
  metrics_port: 9400
  revision: {{ include "baton.revision" . | quote }}
{{- if or .Values.workers.prefill .Values.workers.decode }}
placement:
  prefill_resources: {prefill_pod: 1}
  decode_resources: {decode_pod: 1}
{{- end }}
{{- end }}

{{- $name := print .Release.Name "-settings" }}
{{- $model := include "baton.model" . }}
{{- $old := lookup "v1" "ConfigMap" .Release.Namespace $name | dig "data" "settings.yaml" "" | fromYaml }}
{{- $routers := lookup "apps/v1" "Deployment" .Release.Namespace (print .Release.Name "-router") }}
{{- if and $old.model (ne $old.model $model) (dig "status" "readyReplicas" 0 $routers) }}
{{- fail (printf "This release is serving %s. Install %s as a second release, and move the traffic to it: see docs/deployment.md." $old.model $model) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{ include "baton.labels" (list . "settings") }}
data:
  settings.yaml: |
    {{- merge (include "baton.chartSettings" . | fromYaml) .Values.settings | toYaml | nindent 4 }}
