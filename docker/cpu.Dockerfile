# docker build -f docker/cpu.Dockerfile -t fedstack:cpu .
FROM python:3.11.7-slim-bookworm
ARG TORCH_INDEX=
COPY . /opt/fedstack
RUN bash /opt/fedstack/docker/install-cpu.sh
WORKDIR /work
CMD ["fedstack", "doctor"]
