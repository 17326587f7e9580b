{{/* The labels of a component, which also select it. Takes (list $ COMPONENT). */}}
{{- define "baton.labels" -}}
{{- dict "app.kubernetes.io/name" "baton" "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}

{{/* A selector for several components. Takes (list $ COMPONENT...). */}}
{{- define "baton.pods" -}}
{{- $release := dict "app.kubernetes.io/name" "baton" "app.kubernetes.io/instance" (first .).Release.Name }}
{{- $components := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (rest .) }}
{{- dict "matchLabels" $release "matchExpressions" (list $components) | toJson }}
{{- end }}

{{/* The name of a Secret. Takes (list $ KEY_UNDER_secrets). */}}
{{- define "baton.secret" -}}
{{- $given := (get (first .).Values.secrets (last .)).existingSecret }}
{{- $given | default (printf "%s-%s" (first .).Release.Name (kebabcase (last .))) | quote }}
{{- end }}

{{- define "baton.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{- define "baton.model" -}}
{{ .Values.model.name }}{{ with .Values.model.revision }}@{{ . }}{{ end }}
{{- end }}

{{- define "baton.redisUrl" -}}
{{ .Values.redis.url | default (printf "redis://%s-redis:6379" .Release.Name) }}
{{- end }}

{{/* How long a process may take to drain, with time to spare for its exit. */}}
{{- define "baton.stopSeconds" -}}
{{ dig "health" "drain_s" 30 .Values.settings | ceil | int | add 15 }}
{{- end }}

{{/*
The groups of worker pods, by name. Each has its values, the `slots` in a pod (a worker takes one for
each rank), and the `seed` of slots that a new release fills.
*/}}
{{- define "baton.workerGroups" -}}
{{- $workers := .Values.workers }}
{{- $placement := .Values.settings.placement | default dict }}
{{- $share := ternary ($placement.gpu_share | default 1) 1 (eq .Values.device "cuda") }}
{{- $groups := dict }}
{{- range $role, $size := .Values.pools }}
  {{- $name := ternary $role "workers" (or $workers.prefill $workers.decode | empty | not) }}
  {{- $group := get $groups $name | default (omit $workers "prefill" "decode") }}
  {{- range $key, $value := get $workers $role }}{{ $_ := set $group $key $value }}{{ end }}
  {{- $ranks := get $placement (print $role "_ranks") | default 1 | int }}
  {{- $_ := set $group "slots" (divf 1 $share | floor | mul $group.perPod) }}
  {{- $_ := set $group "seed" (mul $size $ranks | add ($group.seed | default 0)) }}
  {{- $_ := set $groups $name $group }}
  {{- if gt $ranks $group.slots }}
    {{- fail (printf "A %s worker has %d ranks, which must fit in one pod: raise workers.perPod." $role $ranks) }}
  {{- else if gt (int $group.minPods) (int $group.maxPods) }}
    {{- fail "workers.minPods must not exceed workers.maxPods." }}
  {{- end }}
{{- end }}
{{- toJson $groups }}
{{- end }}

{{/* Each worker in a pod serves its metrics on a port of its own, from 9400 up. */}}
{{- define "baton.metricsPorts" -}}
{{- $most := 0 }}
{{- range include "baton.workerGroups" . | fromJson }}{{ $most = max $most .slots }}{{ end }}
{{- $most }}
{{- end }}

{{- define "baton.monitored" -}}
{{- $enabled := toString .Values.monitoring.enabled }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1")) }}true{{ end }}
{{- end }}
