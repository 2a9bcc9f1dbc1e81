# docker build -f docker/cpu.Dockerfile -t fedstack:cpu .
# The full base has a compiler for the kernels. The slim one, which is kept, has none.
FROM python:3.11.7-bookworm AS wheel
COPY . /opt/fedstack
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /opt/fedstack

FROM python:3.11.7-slim-bookworm
ARG TORCH_INDEX=
COPY docker /opt/fedstack/docker
COPY --from=wheel /wheel /wheel
RUN bash /opt/fedstack/docker/install-cpu.sh /wheel/*.whl
WORKDIR /work
CMD ["fedstack", "doctor"]
