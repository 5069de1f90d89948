"""The threads that connect the protocol, the kernels and the wire."""
