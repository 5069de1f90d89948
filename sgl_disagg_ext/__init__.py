"""A KV transfer backend for SGLang's prefill/decode disaggregation. docs/api.md lists its API."""

__all__ = ["BACKEND_NAME", "__version__"]
__version__ = "0.2.0"

BACKEND_NAME = "mooncake_ext"
