# docker build -f docker/ascend.Dockerfile --build-arg CHIP=910b -t fedstack:ascend .
# CHIP is 910 for the 910A, and 910b for the 910B. APEX=1 needs PYTHON=3.10.
ARG CHIP=910b
ARG PYTHON=3.10
FROM ascendai/cann:9.0.0-${CHIP}-ubuntu22.04-py${PYTHON}
ARG TORCH_INDEX=
ARG APEX=0
ARG APEX_REF=master
SHELL ["/bin/bash", "-c"]
COPY . /opt/fedstack
RUN source /usr/local/Ascend/ascend-toolkit/set_env.sh && bash /opt/fedstack/docker/install-ascend.sh
WORKDIR /work
# The base's ENTRYPOINT sets up CANN's environment, so it stays.
CMD ["fedstack", "doctor"]
