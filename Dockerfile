# Four targets: operator, tuner-cpu, tuner-gpu, and tuner-export, which is tuner-cpu with PyTorch.
#
#   make images REGISTRY=registry.example.com/team
#
# A base image needs Python 3.11 or later, with venv. CUDA, cuDNN and TensorRT come from pip, and the driver
# from the node, so the GPU image needs no special base; to give it one, set BASE_IMAGE for that target.
# That base needs Python's headers too, which Inductor compiles against on a GPU.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS builder
# For a mirror of the package index.
ARG PIP_INDEX_URL=""
ENV PIP_INDEX_URL=$PIP_INDEX_URL
ENV PATH=/opt/enginetune/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/src/constraints.txt
WORKDIR /src
COPY pyproject.toml constraints.txt ./
# The dependencies are installed against empty sources, so that a change of the code keeps their layers.
RUN python3 -m venv /opt/enginetune && mkdir -p operator tuner/enginetune && touch README.md \
  && echo '__version__ = "0"' > tuner/enginetune/__init__.py

FROM builder AS project
COPY LICENSE README.md ./
COPY operator operator
COPY tuner tuner
RUN pip install --no-deps --root /project .

FROM builder AS operator-packages
RUN pip install '.[operator]' && pip uninstall -y enginetune pip

FROM builder AS cpu-installed
RUN pip install '.[cpu,openvino,data,serve]' && pip uninstall -y enginetune

FROM cpu-installed AS cpu-packages
# OpenVINO runs without its telemetry package.
RUN pip uninstall -y openvino-telemetry pip

FROM cpu-installed AS export-packages
# A folder or a page of further wheels. With PyTorch's builds for CPUs there, the image is gigabytes smaller.
ARG PIP_FIND_LINKS=""
# `export` leaves out timm and torchvision.
ARG EXPORT_EXTRA=timm
# Only what tuner-cpu lacks goes below /export, so the two images share a layer.
RUN pip install --root /export ".[$EXPORT_EXTRA]" && rm -r /export/opt/enginetune/lib/python3*/site-packages/enginetune*

FROM builder AS gpu-packages
# TensorRT's libraries come from NVIDIA's own index, which a mirror of the package index does not reach.
ARG TENSORRT=yes
# The last two complete the CUDA headers that come with PyTorch, which Inductor compiles against.
RUN case "$TENSORRT" in yes) extra=tensorrt ;; no) extra=gpu ;; *) echo "Set TENSORRT to yes or no." >&2; exit 1 ;; esac \
  && pip install ".[$extra,inductor,timm,serve]" nvidia-cuda-crt nvidia-cuda-cccl \
  && pip uninstall -y enginetune pip && ln -s /opt/enginetune/lib/python3*/site-packages/nvidia/cu13 /opt/enginetune/cuda

FROM ${BASE_IMAGE} AS runtime
# The root is read-only in a pod, where Python would compile the standard library anew at every start.
RUN python3 -m compileall -q -x '/(site|dist)-packages/|/tests?/' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
ENV PATH=/opt/enginetune/bin:$PATH PYTHONUNBUFFERED=1 ORT_DISABLE_TELEMETRY=1 HOME=/tmp USER=enginetune
USER 65532:65532

FROM runtime AS operator
COPY --from=operator-packages /opt/enginetune /opt/enginetune
COPY --from=project /project/opt/enginetune /opt/enginetune
ENTRYPOINT ["enginetune-operator"]

FROM runtime AS tuner-cpu
COPY --from=cpu-packages /opt/enginetune /opt/enginetune
COPY --from=project /project/opt/enginetune /opt/enginetune
ENTRYPOINT ["enginetune"]

FROM runtime AS tuner-export
COPY --from=cpu-packages /opt/enginetune /opt/enginetune
COPY --from=export-packages /export/opt/enginetune /opt/enginetune
COPY --from=project /project/opt/enginetune /opt/enginetune
ENTRYPOINT ["enginetune"]

FROM runtime AS tuner-gpu
USER 0
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists
USER 65532:65532
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_HOME=/opt/enginetune/cuda
# GKE mounts the driver here, and tells neither the loader nor the linker, which Inductor runs with -lcuda.
ENV LIBRARY_PATH=/usr/local/nvidia/lib64${LIBRARY_PATH:+:$LIBRARY_PATH}
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PATH=$PATH:/usr/local/nvidia/bin
COPY --from=gpu-packages /opt/enginetune /opt/enginetune
COPY --from=project /project/opt/enginetune /opt/enginetune
ENTRYPOINT ["enginetune"]
