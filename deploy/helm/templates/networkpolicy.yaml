{{- /* Plain objects: the operator rejects a RayCluster's own spec.networkPolicy, which is alpha. */}}
{{- define "baton.ingress" -}}
{{- $ray := include "baton.pods" (list . "head" "controller" "worker") }}
{{- $monitoring := .Values.networkPolicy.monitoring -}}
head:
  - from: [podSelector: {{ $ray }}]
controller:
  - from: [podSelector: {{ $ray }}]
worker:  # a worker's link and UCX take any free port
  - from: [podSelector: {{ include "baton.pods" (list . "head" "controller" "worker" "router") }}]
  {{- with $monitoring }}
  - from: {{ toJson . }}
    ports: [{port: 9400, endPort: {{ include "baton.metricsPorts" $ | add 9399 }}}]
  {{- end }}
router:
  - ports: [port: 8000, port: 50051]
    {{- with .Values.networkPolicy.clients }}
    from: {{ include "baton.pods" (list $ "test") | fromJson | dict "podSelector" | append . | toJson }}
    {{- end }}
  {{- with $monitoring }}
  - from: {{ toJson . }}
    ports: [port: 8000]
  {{- end }}
{{- if not .Values.redis.url }}
redis:
  - from: [podSelector: {{ include "baton.pods" (list . "head" "controller" "router") }}]
    ports: [port: 6379]
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $component, $ingress := include "baton.ingress" . | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{ include "baton.labels" (list $ $component) }}
spec:
  podSelector:
    matchLabels: {{ include "baton.labels" (list $ $component) }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $ingress | nindent 4 }}
{{- end }}
{{- end }}
