# SGLang with the mooncake_ext backend and the router. Build it from the repository's root.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

# SGLang's image has CUDA 13, and the wheel without a suffix needs CUDA 12.
ARG MOONCAKE=mooncake-transfer-engine-cuda13
ARG PIP_BREAK_SYSTEM_PACKAGES=1

# Every Mooncake wheel installs the same directory, so the image's own has to go first.
RUN python3 -m pip uninstall --yes mooncake-transfer-engine mooncake-transfer-engine-cuda13 \
    && python3 -m pip install --no-cache-dir "${MOONCAKE}==0.3.13.post1" sglang-router==0.3.2

COPY pyproject.toml README.md LICENSE /src/
COPY sgl_disagg_ext /src/sgl_disagg_ext
# A base image with an untested SGLang fails here, and not on a GPU node.
RUN python3 -m pip install --no-cache-dir /src \
    && python3 -c "from sgl_disagg_ext import installation as i; i.check_sglang(i.installed_version('sglang'))"
