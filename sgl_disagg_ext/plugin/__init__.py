"""The adapter to SGLang, and the only package that imports it."""


def register() -> None:
    """SGLang's plugin entry point."""
