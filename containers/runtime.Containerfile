# Python, torch and evoformer. The context is a folder that holds a release's wheels. Any other
# wheels in it are used too, so with OFFLINE=1 the build needs no network.
ARG BASE_IMAGE=docker.io/library/python:3.12-slim
FROM ${BASE_IMAGE}

# The last torch on PyPI that still has code for the V100. The build fails unless it has CUDA.
ARG TORCH=torch==2.10.0
# The build fails unless evoformer covers these.
ARG GPUS=all
ARG OFFLINE=0

# On aarch64, PyPI's torch 2.10.0 has no CUDA, and pip prefers the build from PyTorch's own index.
# evoformer never comes from an index, where the name may be another project's.
# hadolint ignore=DL3013
RUN --mount=type=bind,target=/wheels \
    if [ "$(uname -m)" = aarch64 ]; then set -- --extra-index-url=https://download.pytorch.org/whl/cu128; else set --; fi \
    && PIP_NO_INDEX="${OFFLINE}" python -m pip install --no-cache-dir --find-links /wheels "$@" "${TORCH}" \
    && python -m pip install --no-cache-dir --no-index --find-links /wheels evoformer==0.2.0 \
    && python -c "from evoformer import attention" \
    && evoformer targets "${GPUS}" \
    && python -c "import sys, torch; sys.exit(0 if torch.version.cuda else 'torch ' + torch.__version__ + ' has no CUDA. Name a CUDA build in TORCH, or put its wheels beside the release.')"

# The NVIDIA container toolkit brings the driver. The image needs no CUDA toolkit.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["evoformer", "doctor"]
