"""Control connections: TCP streams of frames, between parties that have proved the token.

They are plain sockets because ZeroMQ buffers a message of any number of parts, from anyone,
before its owner can refuse it.
"""
