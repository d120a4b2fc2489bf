# The Ray head and workers, the job submitter and the MLflow server all use this image.
#   docker build -t segcore:gpu .
#   docker build -t segcore:cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .

# BASE can be any Debian or Ubuntu image with Python 3.14 and its venv module. PyTorch's wheels include CUDA.
ARG BASE=python:3.14-slim-trixie
FROM ${BASE}

# torch.compile needs gcc for a GPU and g++ for a CPU, KubeRay's probes call wget, and rasterio's wheel needs libexpat.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libc6-dev libexpat1 wget && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY requirements.lock /opt/
RUN pip install --no-cache-dir --no-deps -r /opt/requirements.lock
ARG TORCH="torch==2.16.0 torchvision==0.29.2"
ARG TORCH_INDEX=""
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} $TORCH

COPY pyproject.toml README.md LICENSE /opt/source/
COPY segcore /opt/source/segcore
RUN pip install --no-cache-dir --no-deps /opt/source && rm -r /opt/source

# Ray queries cloud metadata addresses to identify its provider, unless ray_bootstrap_config.yaml is in its home directory.
RUN useradd --create-home --non-unique --uid 1000 segcore \
    && echo '{}' > /home/segcore/ray_bootstrap_config.yaml \
    && install -d -o segcore /app
COPY --chown=1000 jobs /app/jobs
ARG COMMIT=""
# GKE mounts the NVIDIA driver under /usr/local/nvidia, and the image must add it to the search paths.
ENV HOME=/home/segcore \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin \
    SEGCORE_COMMIT=$COMMIT \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_GRAFANA_HOST=DISABLED \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""
WORKDIR /app
USER 1000
CMD ["segcore", "--help"]
