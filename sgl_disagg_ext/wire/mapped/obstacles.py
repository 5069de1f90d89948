"""What keeps the mapped wire from a GPU's pools, as far as a launch's settings show it."""

from collections.abc import Mapping

from sgl_disagg_ext.errors import ConfigError


def export_obstacle(environ: Mapping[str, str]) -> ConfigError | None:
    """Only decode exports. SGLang's custom pool takes its pools out of torch's allocator."""
    if environ.get("SGLANG_MOONCAKE_CUSTOM_MEM_POOL", "").lower() in ("nvlink", "true"):
        return None
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:true" in environ.get(variable, "").replace(" ", "").lower():
            fix = f"Take them out of {variable} on decode."
            return ConfigError("The mapped wire cannot export expandable segments", fix=fix)
    return None
