# The image that the Helm chart runs, on GPUs or on the CPU:  docker build -t baton:0.1.0 .
FROM python:3.11-slim

# Triton compiles its launchers with gcc at run time, and UCX loads the RDMA libraries if it can.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        gcc libc6-dev ibverbs-providers libibverbs1 librdmacm1 procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 baton

# The dependencies, CUDA's libraries among them, get a layer that a change of code leaves alone.
WORKDIR /tmp
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir --requirement requirements.txt --constraint constraints.txt
RUN --mount=target=/source,rw pip install --no-cache-dir --no-deps /source

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8000 50051
CMD ["clusterctl", "serve", "--host", "0.0.0.0"]
