{{/*
The pods of the RayCluster. KubeRay adds the `ray start` command, the token, a liveness probe,
an init container that waits for the head, and the autoscaler beside the head.

Ray asks cloud metadata addresses where it is unless ~/ray_bootstrap_config.yaml exists. That file
comes from an annotation, not a ConfigMap, since KubeRay's cleanup Job is a copy of the head that
runs after `helm uninstall`.
*/}}

{{- define "baton.rayAnnotations" -}}
baton/ray-bootstrap: "max_workers: 0"
{{- end }}

{{- define "baton.rayEnv" -}}
- {name: HOME, value: /home/baton}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}  # Ray would idle for 30 s after SIGTERM
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}

{{- define "baton.rayMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: home, mountPath: /home/baton}
- {name: bootstrap, mountPath: /home/baton/ray_bootstrap_config.yaml, subPath: config}
{{- end }}

{{- define "baton.rayVolumes" -}}
- {name: tmp, emptyDir: {}}
- {name: home, emptyDir: {}}
- name: bootstrap
  downwardAPI:
    items:
      - path: config
        fieldRef: {fieldPath: "metadata.annotations['baton/ray-bootstrap']"}
{{- end }}

{{- define "baton.rayParams" -}}
node-ip-address: $POD_IP
object-store-memory: "100000000"  # no request passes through it
{{- end }}

{{- define "baton.headPod" -}}
metadata:
  labels: {{ include "baton.labels" (list . "head") }}
  annotations: {{- include "baton.rayAnnotations" . | nindent 4 }}
spec:
  {{- include "baton.pod" . | nindent 2 }}
  {{- include "baton.scheduling" .Values | indent 2 }}
  containers:
    - name: ray
      {{- include "baton.container" . | nindent 6 }}
      securityContext: {{ include "baton.confined" . }}
      resources: {{ toJson .Values.head.resources }}
      ports:
        - {name: gcs, containerPort: 6379}
      env: {{- include "baton.rayEnv" . | nindent 8 }}
      volumeMounts: {{- include "baton.rayMounts" . | nindent 8 }}
  volumes: {{- include "baton.rayVolumes" . | nindent 4 }}
{{- end }}

{{/*
The controller is a Ray driver, so it shares a container with a raylet. KubeRay never restarts a
pod for new settings: the liveness probe does, as well as when the raylet's agent is gone.
*/}}
{{- define "baton.controllerPod" -}}
metadata:
  labels: {{ include "baton.labels" (list . "controller") }}
  annotations:
    {{- include "baton.rayAnnotations" . | nindent 4 }}
    ray.io/overwrite-container-cmd: "true"
spec:
  {{- include "baton.pod" . | nindent 2 }}
  {{- include "baton.scheduling" .Values | indent 2 }}
  automountServiceAccountToken: false
  containers:
    - name: controller
      {{- include "baton.container" . | nindent 6 }}
      securityContext: {{ include "baton.confined" . }}
      resources: {{ toJson .Values.controller.resources }}
      command: [bash, -ec]
      args:
        - |
          cp /config/settings.yaml /tmp/settings.yaml
          eval "${KUBERAY_GEN_RAY_START_CMD/--block/}"
          exec clusterctl controller --ray-address "$RAY_ADDRESS" --config /tmp/settings.yaml
      startupProbe:
        tcpSocket: {port: 52365}
        periodSeconds: 2
        failureThreshold: 150
      livenessProbe:
        exec:
          command: [bash, -ec, "cmp /config/settings.yaml /tmp/settings.yaml; : </dev/tcp/$POD_IP/52365"]
        periodSeconds: 2
        timeoutSeconds: 5
      env:
        {{- include "baton.rayEnv" . | nindent 8 }}
        {{- include "baton.storeEnv" . | nindent 8 }}
        {{- include "baton.modelEnv" (list . dict) | nindent 8 }}
      volumeMounts:
        {{- include "baton.rayMounts" . | nindent 8 }}
        - {name: config, mountPath: /config}
        - {name: cache, mountPath: /cache}
  volumes:
    {{- include "baton.rayVolumes" . | nindent 4 }}
    {{- include "baton.cacheVolume" . | nindent 4 }}
    - {name: config, configMap: {name: {{ .Release.Name }}-settings}}
{{- end }}

{{/* Takes (list $ GROUP REVISION). */}}
{{- define "baton.workerPod" -}}
{{- $ := first . }}
{{- $group := index . 1 }}
{{- $rdma := $.Values.kvTransfer.rdma }}
{{- $devices := deepCopy $rdma.resources }}
{{- if eq $.Values.device "cuda" }}{{ $_ := set $devices "nvidia.com/gpu" $group.perPod }}{{ end -}}
metadata:
  labels: {{ include "baton.labels" (list $ "worker") }}
  annotations: {{ include "baton.rayAnnotations" $ | fromYaml | merge (deepCopy $rdma.annotations) | toJson }}
spec:
  {{- include "baton.pod" $ | nindent 2 }}
  {{- include "baton.scheduling" $group | indent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ include "baton.stopSeconds" $ | add $group.handoverSeconds }}
  containers:
    - name: worker
      {{- include "baton.container" $ | nindent 6 }}
      {{- if $rdma.ipcLock }}
      securityContext:  # Kubernetes gives added capabilities to root only
        runAsNonRoot: false
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [IPC_LOCK]}
      {{- else }}
      securityContext: {{ include "baton.confined" $ }}
      {{- if $rdma.resources }}
      command:  # KubeRay runs this first
        - ulimit -l unlimited || { echo "RDMA needs locked memory; see kvTransfer.rdma.ipcLock"; exit 1; }
      {{- end }}
      {{- end }}
      resources: {{ merge (dict "limits" $devices) $group.resources | toJson }}
      ports:
        {{- range until (int $group.slots) }}
        - {name: metrics-{{ . }}, containerPort: {{ add 9400 . }}}
        {{- end }}
      readinessProbe:
        exec: {command: [clusterctl, node, ready]}
        periodSeconds: 5
        timeoutSeconds: 10
      lifecycle:  # SIGTERM never reaches a Ray actor
        preStop:
          exec: {command: [clusterctl, node, drain, --handover, "{{ int $group.handoverSeconds }}"]}
      env:
        {{- include "baton.rayEnv" $ | nindent 8 }}
        - {name: BATON_NODE__FOLDER, value: /tmp/baton}
        - {name: BATON_NODE__REVISION, value: {{ last . | quote }}}
        - {name: TRITON_CACHE_DIR, value: /cache/triton}
        {{- include "baton.modelEnv" (list $ $.Values.kvTransfer.env) | nindent 8 }}
      volumeMounts:
        {{- include "baton.rayMounts" $ | nindent 8 }}
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    {{- include "baton.rayVolumes" $ | nindent 4 }}
    {{- include "baton.cacheVolume" $ | nindent 4 }}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $group.sharedMemory }}}}
{{- end }}

{{/* Changes with the worker pods' template. `clusterctl status` flags workers that have another. */}}
{{- define "baton.revision" -}}
{{- $pods := list }}
{{- range include "baton.workerGroups" . | fromJson }}
  {{- $pods = append $pods (include "baton.workerPod" (list $ . "") | fromYaml) }}
{{- end }}
{{- toJson $pods | sha256sum | trunc 12 }}
{{- end }}
