{{- /* A RayCluster has no scale subresource, so a budget for its pods must be a minAvailable count. */}}
{{- range $component, $budget := dict "router" "maxUnavailable: 1" "worker" (printf "minAvailable: %d" (int .Values.workers.minAvailable)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{ include "baton.labels" (list $ $component) }}
spec:
  {{ $budget }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "baton.labels" (list $ $component) }}
{{- end }}
