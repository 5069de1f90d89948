# Dynamo's SGLang runtime with the mooncake_ext backend. Build it from the repository's root.
# DYNAMO_IMAGE is NVIDIA's `sglang-runtime` image. The tests run Dynamo 1.6.1.
ARG DYNAMO_IMAGE
FROM ${DYNAMO_IMAGE}

ARG PIP_BREAK_SYSTEM_PACKAGES=1

USER root
COPY pyproject.toml README.md LICENSE /src/
COPY sgl_disagg_ext /src/sgl_disagg_ext
# A base image with an untested SGLang fails here, and not on a GPU node.
RUN python3 -m pip install --no-cache-dir /src \
    && python3 -c "from sgl_disagg_ext.plugin import release as r; r.check_sglang(r.sglang_version())"
USER dynamo
