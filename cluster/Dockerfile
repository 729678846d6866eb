# One image for the head, the workers and the client. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t my-registry/raycd:latest .
#
# Torch's wheels bring CUDA, so a GPU node needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# KubeRay's probes call wget, and Ray's AWS autoscaler reaches its nodes with ssh and rsync.
# rasterio's wheel needs libexpat.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libexpat1 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY raycd /src/raycd
# boto3 is for the AWS autoscaler. The pin of botocore settles its version.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[planetary-computer]" boto3

# Unless it has no address to send to, a Ray head reports that usage statistics are off.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
ENV HF_HUB_DISABLE_TELEMETRY=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
COPY --chown=ray jobs jobs
