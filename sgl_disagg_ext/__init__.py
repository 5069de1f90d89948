"""A KV transfer backend for SGLang's prefill/decode disaggregation."""

import sys

from sgl_disagg_ext._moved import MovedModules

__version__ = "0.1.0"

BACKEND_NAME = "mooncake_ext"

sys.meta_path.append(MovedModules())
