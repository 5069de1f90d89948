# The bootstrap daemon, without torch, SGLang or Mooncake. Build it from the repository's root.
FROM python:3.11-slim

COPY pyproject.toml README.md LICENSE /src/
COPY sgl_disagg_ext /src/sgl_disagg_ext
RUN python3 -m pip install --no-cache-dir /src

USER 65534:65534
EXPOSE 8998
HEALTHCHECK --interval=10s --timeout=5s \
    CMD ["python3", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8998/health/ready')"]
ENTRYPOINT ["sgl-disagg"]
CMD ["bootstrap", "--host", "0.0.0.0", "--port", "8998"]
