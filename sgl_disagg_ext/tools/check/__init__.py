"""`sgl-disagg check`: what start-up would say of a deployment, without SGLang or a GPU."""
