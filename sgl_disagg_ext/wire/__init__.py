"""The only package that knows Mooncake. The rest of the backend sees `interface.Wire`."""
