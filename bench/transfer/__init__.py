"""Our backend, SGLang's built-in one and a plain engine write, side by side."""
