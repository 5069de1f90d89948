# SGLang with the mooncake_ext backend and the router. Build it from the repository's root.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

ARG PIP_BREAK_SYSTEM_PACKAGES=1

# The image's own Mooncake wheel stays, because it was built for the image's CUDA and torch.
RUN python3 -m pip install --no-cache-dir smg==1.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY sgl_disagg_ext /src/sgl_disagg_ext
# A base image with an untested SGLang fails here, and not on a GPU node.
RUN python3 -m pip install --no-cache-dir /src \
    && python3 -c "from sgl_disagg_ext.plugin import release as r; r.check_sglang(r.sglang_version())"
