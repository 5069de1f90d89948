"""`sgl-disagg check`: what start-up would say of a launch line, without SGLang or a GPU."""
