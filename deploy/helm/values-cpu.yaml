# A trial with no GPU: one prefill and one decode worker in one pod, and every KV cache handed off.
device: cpu
workers:
  resources:
    requests: {cpu: 4, memory: 6Gi}
  sharedMemory: 1Gi
  tolerations: []
router:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
settings:
  engine: {cpu_threads: 2}
  routing: {disaggregate: always}
  targets: {first_token_s: 5, gap_s: 0.2}
