# The devel image has nvcc, with which FlashInfer builds its kernels at the first start.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Triton needs a C compiler and Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/lockstep/bin:$PATH
# These are the releases that were measured on an H100. This torch is built for CUDA 13.0.
RUN python3 -m venv /opt/lockstep \
    && /opt/lockstep/bin/pip install --no-cache-dir torch==2.11.0 flashinfer-python==0.6.18.post1

ARG EXTRAS=cuda
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRAS]"

# Downloaded weights and compiled kernels go under the home folder, so mount a volume there.
RUN useradd --create-home --uid 10001 lockstep
USER 10001
WORKDIR /home/lockstep

EXPOSE 30000
# A frozen server has the kernel kill it, and the kernel would spare it as process 1.
ENTRYPOINT ["tini", "--", "python", "-m", "runtime.launch_server", "--host", "0.0.0.0"]
