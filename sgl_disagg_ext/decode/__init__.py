"""Decode-side memory: how large the state pool is, and where retracted requests wait."""
