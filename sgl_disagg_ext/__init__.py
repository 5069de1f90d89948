"""A KV transfer backend for SGLang's prefill/decode disaggregation."""

__version__ = "0.1.0"

BACKEND_NAME = "mooncake_ext"
