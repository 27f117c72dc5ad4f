# make image [CUDA=12.6] [IMAGE=registry/yolobatch:tag] [ARGS='--build-arg BASE_IMAGE=...']
#
# BASE_IMAGE may be any Debian or Ubuntu image that has python3.14 with venv and the C headers. One base serves both
# CUDA builds: torch's wheels contain the CUDA libraries, and the container runtime mounts the driver.
# A site's pip settings and certificates can be passed as the secrets `pip` and `ca`.
ARG BASE_IMAGE=docker.io/library/python:3.14-slim-trixie
FROM ${BASE_IMAGE}

# Triton compiles its kernel launchers at run time, with gcc and Python's headers.
# Without libibverbs and its providers, NCCL falls back to TCP between nodes.
ARG PACKAGES="gcc libc6-dev libgomp1 ca-certificates fonts-wqy-microhei libibverbs1 ibverbs-providers"
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends passwd ${PACKAGES} \
 && rm -rf /var/lib/apt/lists/* \
 && python3.14 -m venv /opt/yolobatch \
 && useradd --create-home yolobatch
ENV PATH=/opt/yolobatch/bin:$PATH PYTHONNOUSERSITE=1 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility

ARG REQUIREMENTS=images/requirements.txt
COPY ${REQUIREMENTS} /opt/yolobatch/requirements.txt
# Another build of torch and torchvision than the pinned one. It brings its own CUDA libraries from its own index.
ARG TORCH=""
ARG TORCH_INDEX=""
RUN --mount=type=secret,id=pip,target=/etc/pip.conf --mount=type=secret,id=ca,target=/run/ca.pem \
    install="pip install --no-cache-dir $([ ! -s /run/ca.pem ] || echo --cert=/run/ca.pem)" \
 && { [ -z "$TORCH" ] || sed -i -E '/^nvidia-ml-py/!{/^(torch|triton|nvidia-|cuda-)/d}' /opt/yolobatch/requirements.txt; } \
 && $install --no-deps --requirement /opt/yolobatch/requirements.txt \
 && { [ -z "$TORCH" ] || $install --index-url "$TORCH_INDEX" $TORCH; }

COPY pyproject.toml README.md LICENSE /opt/source/
COPY src /opt/source/src
COPY jobs /opt/source/jobs
RUN pip install --no-cache-dir --no-deps --no-index --no-build-isolation /opt/source

USER yolobatch
WORKDIR /home/yolobatch
ENTRYPOINT []
CMD ["yolobatch", "--help"]
