# An example for production: other GPUs for each role, RDMA between them, and the autoscaler on.
# The claim, the node labels and the RDMA names are your cluster's own.
model:
  name: Qwen/Qwen3-8B
  cache:
    persistentVolumeClaim: {claimName: models}
pools: {prefill: 2, decode: 2}
workers:
  perPod: 1
  resources:
    requests: {cpu: 8, memory: 64Gi}
  prefill:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  decode:
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
kvTransfer:
  env: {UCX_NET_DEVICES: "mlx5_0:1"}
  rdma:
    resources: {rdma/hca: 1}
    annotations: {k8s.v1.cni.cncf.io/networks: roce}
settings:
  autoscale: {enabled: true, max_workers: 8}
  kv: {host_bytes: 34359738368}
