"""Moves the bytes: Mooncake, pack kernels, control sockets and the thread that drives them."""
