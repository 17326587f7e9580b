# The image that the Helm chart runs, on GPUs or on the CPU:  docker build -t baton:0.1.0 .
FROM python:3.12-slim

# Triton compiles its launchers with gcc at run time, and UCX loads the RDMA libraries if it can.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        gcc libc6-dev ibverbs-providers libibverbs1 librdmacm1 procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 baton

# The dependencies, CUDA's libraries among them, get a layer that a change of code leaves alone.
RUN --mount=source=pyproject.toml,target=/tmp/pyproject.toml \
    python -c "import tomllib; print(*tomllib.load(open('/tmp/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | pip install --no-cache-dir --requirement /dev/stdin
RUN --mount=target=/source,rw pip install --no-cache-dir --no-deps /source

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /tmp
EXPOSE 8000 50051
CMD ["clusterctl", "serve", "--host", "0.0.0.0"]
