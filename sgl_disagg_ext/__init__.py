"""A KV transfer backend for SGLang's prefill/decode disaggregation. docs/api.md lists its API."""

import sys

from sgl_disagg_ext._compat import ReleasedNames

__all__ = ["BACKEND_NAME", "__version__"]
__version__ = "0.1.0"

BACKEND_NAME = "mooncake_ext"

sys.meta_path.insert(0, ReleasedNames())
