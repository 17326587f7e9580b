{{- /* The alerts and dashboards are plain files, in which $namespace and $release choose a release. */}}
{{- define "baton.forRelease" -}}
{{- $ := first . }}
{{- $.Files.Get (last .) | replace "$namespace" $.Release.Namespace | replace "$release" $.Release.Name }}
{{- end }}

{{- if include "baton.monitored" . }}
{{- $labels := include "baton.labels" (list . "monitoring") | fromJson | merge (deepCopy .Values.monitoring.labels) }}
{{- $workerPorts := list }}
{{- range include "baton.metricsPorts" . | int | until }}{{ $workerPorts = append $workerPorts (print "metrics-" .) }}{{ end }}
{{- range $component, $ports := dict "router" (list "http") "worker" $workerPorts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ include "baton.labels" (list $ $component) }}
  podMetricsEndpoints:
    {{- range $ports }}
    - port: {{ . }}
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: release, replacement: {{ quote $.Release.Name }}}
    {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  {{- $slow := .Values.monitoring.slowLinkBytesPerSecond | default (ternary 5e9 1e8 (eq .Values.device "cuda")) }}
  {{- include "baton.forRelease" (list . "alerts.yaml") | replace "$slow_link" (toJson $slow) | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboards
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  {{- $name := printf "%s-%s-%s" $.Release.Namespace $.Release.Name (base $path) }}
  {{- $dashboard := include "baton.forRelease" (list $ $path) | mustFromJson }}
  {{- $_ := set $dashboard "uid" (sha256sum $name | trunc 16) }}
  {{- $_ := set $dashboard "title" (printf "%s (%s/%s)" $dashboard.title $.Release.Namespace $.Release.Name) }}
  {{- $_ := set $dashboard.templating "list" (slice $dashboard.templating.list 0 1) }}
  {{ $name }}: {{ toJson $dashboard | quote }}
  {{- end }}
{{- end }}
