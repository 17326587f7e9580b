{{- define "baton.raySpec" -}}
rayVersion: {{ index .Chart.Annotations "baton/ray-version" | quote }}
upgradeStrategy: {type: None}  # Recreate would delete every pod at once
authOptions: {mode: token, secretName: {{ include "baton.secret" (list . "rayToken") }}}
gcsFaultToleranceOptions:
  {{- $redis := include "baton.redisUrl" . | urlParse }}
  redisAddress: "{{ $redis.scheme }}://{{ $redis.host }}"
  {{- with $redis.userinfo }}
  redisUsername: {value: {{ quote . }}}
  {{- end }}
  redisPassword:
    valueFrom: {secretKeyRef: {name: {{ include "baton.secret" (list . "redis") }}, key: password}}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ int .Values.workers.idleSeconds }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  securityContext: {{ include "baton.confined" . }}
  env:
    {{- include "baton.rayEnv" . | nindent 4 }}
    - {name: RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER, value: "0"}  # it needs only the head, on loopback
  volumeMounts: {{- include "baton.rayMounts" . | nindent 4 }}
headGroupSpec:
  # A fixed address. KubeRay's default is a name that vanishes with the head, and after failed
  # look-ups Ray's clients take up to two minutes to notice a new one.
  headService:
    spec: {type: ClusterIP, publishNotReadyAddresses: true}
  rayStartParams:
    {{- include "baton.rayParams" . | nindent 4 }}
    num-cpus: "0"
    num-gpus: "0"
    include-dashboard: "false"
  template: {{- include "baton.headPod" . | nindent 4 }}
workerGroupSpecs:
  - groupName: controller
    replicas: 1
    minReplicas: 1
    maxReplicas: 1
    rayStartParams:
      {{- include "baton.rayParams" . | nindent 6 }}
      num-cpus: "0"
      num-gpus: "0"
    template: {{- include "baton.controllerPod" . | nindent 6 }}
  {{- range $name, $group := include "baton.workerGroups" . | fromJson }}
  - groupName: {{ $name }}
    replicas: {{ divf .seed .slots | ceil | max .minPods | min .maxPods }}
    minReplicas: {{ int .minPods }}
    maxReplicas: {{ int .maxPods }}
    rayStartParams:
      {{- include "baton.rayParams" $ | nindent 6 }}
      num-cpus: "{{ ternary .perPod 0 (eq $.Values.device "cpu") }}"
      num-gpus: "{{ ternary .perPod 0 (eq $.Values.device "cuda") }}"
      {{- if ne $name "workers" }}
      resources: {{ dict (print $name "_pod") .slots | toJson | squote | quote }}
      {{- end }}
    template: {{- include "baton.workerPod" (list $ $group (include "baton.revision" $)) | nindent 6 }}
  {{- end }}
{{- end }}

{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "The release's name must start with a letter, and have at most 40 letters, digits and dashes." }}
{{- end }}
{{- $spec := include "baton.raySpec" . | fromYaml }}
{{- with $spec.Error }}{{ fail . }}{{ end }}

{{- /*
Ray's autoscaler owns the number of pods, and an upgrade keeps its count. The groups are one field
to a server-side apply, which would conflict over any difference, even a default that the API server
filled in. So while the values give the same spec as before, the live one is applied as it is.
*/}}
{{- $live := lookup "ray.io/v1" "RayCluster" .Release.Namespace .Release.Name }}
{{- $unseeded := deepCopy $spec }}
{{- range $unseeded.workerGroupSpecs }}{{ $_ := unset . "replicas" }}{{ end }}
{{- $digest := toJson $unseeded | sha256sum | trunc 12 }}
{{- if eq $digest (dig "metadata" "annotations" "baton/spec" "" $live) }}
  {{- $spec = $live.spec }}
{{- else }}
  {{- range $old := dig "spec" "workerGroupSpecs" list $live }}
    {{- range $new := $spec.workerGroupSpecs }}
      {{- if eq $old.groupName $new.groupName }}
        {{- range $key, $value := pick $old "replicas" "scaleStrategy" }}{{ $_ := set $new $key $value }}{{ end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ include "baton.labels" (list . "ray") }}
  annotations:
    baton/spec: {{ quote $digest }}
    {{- if not .Values.redis.url }}
    # The bundled Redis is deleted first, and KubeRay would try to clean it for 300 s.
    ray.io/gcs-ft-deletion-timeout: "1"
    {{- end }}
spec: {{- toYaml $spec | nindent 2 }}
