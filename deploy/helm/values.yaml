# docs/deployment.md explains these. The defaults serve a small model from one pod with two GPUs.

image:
  repository: baton  # build it from the Dockerfile, and push it where the nodes can pull it
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder under /cache
  revision: ""  # a hub commit; by default, the newest when the release first starts
  tokenSecret: ""  # a Secret with a hub token under the key `token`
  # The volume at /cache, for models and compiled kernels. By default each pod has an empty one.
  # Example: {persistentVolumeClaim: {claimName: models}}, with a ReadWriteMany claim.
  cache: {}

device: cuda  # or cpu

# The workers that a new release starts with. Later, use `clusterctl scale` or the autoscaler.
pools:
  prefill: 1
  decode: 1

# Baton's own settings, as in docs/settings.md. Example: {autoscale: {enabled: true}}
settings: {}

# Variables for the routers, the controller and the workers. Example: {HTTPS_PROXY: "..."}
env: {}

workers:
  perPod: 2  # GPUs in a pod, or workers on the CPU. Within a pod, KV needs no network.
  minPods: 0
  maxPods: 8
  resources:  # the GPUs are added for you
    requests: {cpu: 8, memory: 32Gi}
  sharedMemory: 8Gi
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Any of the keys above, for one role. If either is given, each role gets pods of its own.
  prefill: {}
  decode: {}
  idleSeconds: 60  # a pod with no worker is removed after this long
  handoverSeconds: 120  # how long a stopping pod serves on while its replacement loads
  minAvailable: 1  # evictions leave this many serving pods

kvTransfer:
  backend: UCX  # of NIXL
  env: {}  # Example: {UCX_NET_DEVICES: "mlx5_0:1"}
  rdma:
    resources: {}  # giving any turns RDMA on. Example: {rdma/hca: 1}
    annotations: {}  # Example: {k8s.v1.cni.cncf.io/networks: roce}
    # RDMA locks memory, so the container runtime must allow that without limit. Where it cannot,
    # this runs the workers as root, with IPC_LOCK as their only capability.
    ipcLock: false

router:
  replicas: 2
  resources:
    requests: {cpu: 1, memory: 1Gi}
  service:
    type: ClusterIP
    annotations: {}

controller:
  resources:
    requests: {cpu: 250m, memory: 1Gi}

head:
  resources:
    requests: {cpu: 500m, memory: 2Gi}

# Where the routers, the controller, Ray's head and Redis run.
nodeSelector: {}
tolerations: []

redis:
  # An external Redis: redis://[USER@]HOST:PORT, or rediss://. It needs secrets.redis.
  url: ""
  # The bundled one:
  image: redis:7.4
  storage: 1Gi
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# Each is generated once, unless you name a Secret that has the key in the comment.
secrets:
  apiKeys: {existingSecret: ""}  # keys (one a line)
  adminKey: {existingSecret: ""}  # key
  rayToken: {existingSecret: ""}  # auth_token
  redis: {existingSecret: ""}  # password

networkPolicy:
  enabled: true
  clients: []  # the peers that may reach the routers; by default, all
  monitoring:  # the peers that may read metrics
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  enabled: auto  # PodMonitors, alerts and dashboards; auto: if the Prometheus operator is installed
  labels: {}  # those that your Prometheus selects by. Example: {release: kube-prometheus-stack}
  slowLinkBytesPerSecond: 0  # by default 5 GB/s on GPUs and 100 MB/s on the CPU
