"""Works out a deployment from a model's config.json, without torch, SGLang or weights."""
