# docker build -f docker/cuda.Dockerfile -t fedstack:cuda .
# CUDA=12.6 suits older drivers.
ARG CUDA=13.0
FROM pytorch/pytorch:2.13.0-cuda${CUDA}-cudnn9-runtime
# The base keeps torch in the system's Python.
ENV PIP_BREAK_SYSTEM_PACKAGES=1
COPY . /opt/fedstack
RUN bash /opt/fedstack/docker/install-fedstack.sh
WORKDIR /work
CMD ["fedstack", "doctor"]
