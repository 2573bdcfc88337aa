# The image for rayjob.yaml, raycluster.yaml and vms.yaml. From the top of the repository:
#   docker build -f cluster/Dockerfile -t REGISTRY/tiltlab:0.1.0 . && docker push REGISTRY/tiltlab:0.1.0
# PyTorch's wheels bring the CUDA libraries; the node supplies the driver.
FROM python:3.14-slim

# Triton builds its kernel launchers with gcc, KubeRay's probes call wget, and `ray up` uses ssh and rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/tiltlab
COPY pyproject.toml constraints.txt README.md ./
COPY platform platform
COPY experiments experiments
RUN pip install --no-cache-dir --constraint constraints.txt . 'ray[default]'

# Even with usage stats off, a Ray head asks cloud metadata addresses who hosts it unless this file exists,
# and posts one report to the address below.
RUN echo '{}' > /root/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
