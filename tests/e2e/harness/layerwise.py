"""Settings under which the small models are sent layer by layer."""

# The test models' layers are far smaller than a step of the default size.
LAYERWISE = {"SGL_DISAGG_LAYERWISE": 1, "SGL_DISAGG_LAYER_STEP_KB": 1}
CHUNKS = ["--chunked-prefill-size", 128]
DEEP = {
    "llama": {"num_hidden_layers": 8},
    "deepseek_v3": {"num_hidden_layers": 8, "first_k_dense_replace": 8},
}
