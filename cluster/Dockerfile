# One image for every node. From the repository's root: docker build -f cluster/Dockerfile -t REGISTRY/bfdet-ray:0.1.0 .
# vLLM pins a torch that detectron2 has no build for, so each has its own environment.
FROM mambaorg/micromamba:2.3.2 AS micromamba

# The `devel` image, because vLLM compiles kernels when it starts.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba

# Ray's autoscaler sets workers up with ssh and rsync, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/bfdet-ray
COPY constraints.txt environment-gpu.yml ./
RUN CONDA_OVERRIDE_CUDA=12.9 micromamba create --yes --prefix /opt/bfdet --file environment-gpu.yml \
    && micromamba clean --all --yes

# Ray refuses a worker whose Python or Ray differs from the cluster's, so both versions are copied, not repeated.
RUN version="$(/opt/bfdet/bin/python -c 'import platform; print(platform.python_version())')" \
    && micromamba create --yes --prefix /opt/vllm --override-channels --channel conda-forge "python=$version" pip \
    && micromamba clean --all --yes \
    && /opt/vllm/bin/pip install --no-cache-dir boto3 "$(sed -n 's/^ray==/ray[llm]==/p' constraints.txt)"

# The dependencies come before the code, so that a change to the code rebuilds only the last layers.
COPY pyproject.toml LICENSE README.md ./
RUN mkdir bfdet_ray \
    && /opt/bfdet/bin/pip install --no-cache-dir --constraint <(grep -v '^torch' constraints.txt) . \
    && rm -rf build
COPY . .
RUN for environment in bfdet vllm; do \
        "/opt/$environment/bin/pip" install --no-cache-dir --no-deps --force-reinstall --editable . || exit 1; \
    done \
    && versions='import bfdet_ray, platform, ray; print(platform.python_version(), ray.__version__)' \
    && both="$(/opt/bfdet/bin/python -c "$versions")" \
    && test "$both" = "$(/opt/vllm/bin/python -c "$versions")" \
    && /opt/bfdet/bin/python -c 'import boto3, detectron2, torch; assert torch.version.cuda'

# vLLM's environment comes last, for its build tools.
ENV PATH=/opt/bfdet/bin:$PATH:/opt/vllm/bin \
    BFDET_VLLM_PYTHON=/opt/vllm/bin/python \
    HOME=/home/ubuntu \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    VLLM_NO_USAGE_STATS=1

# The id of the hosts' `ubuntu` too, who owns the token file that `ray up` mounts.
USER 1000
# Without this file Ray asks cloud metadata addresses where it runs. `ray up` replaces it.
RUN echo '{}' > "$HOME/ray_bootstrap_config.yaml"
ENTRYPOINT []
CMD ["bash"]
