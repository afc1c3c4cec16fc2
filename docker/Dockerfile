# From the checkout's root: docker build --file docker/Dockerfile --tag zerotune .
# The base is any Debian or Ubuntu with Python 3.11 or newer. torch brings its own CUDA 13.0 libraries, and DeepSpeed
# builds its optional kernels only with an nvcc of the same major version.
ARG BASE_IMAGE=docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE_IMAGE}

# torch.compile and Triton build Python extensions at run time, so the compiler and the headers stay.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && rm -r /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/zerotune
# The largest download has a layer of its own, which a change of our source leaves alone.
COPY constraints.txt .
RUN python3 -m venv /opt/venv && pip install --no-cache-dir --constraint constraints.txt torch
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt ".[4bit]" && rm -r build ./*.egg-info

# Both folders are open to all, so that `docker run --user` may name any id.
RUN useradd --home-dir /home/zerotune zerotune && install --directory --mode 1777 /home/zerotune /workspace
ENV HOME=/home/zerotune
USER zerotune
WORKDIR /workspace
CMD ["zerotune", "--help"]
