"""Rank processes that hold SGLang's real pools and transfer backends, but no model.

SGLang's own code builds their `KVArgs` and index lists. The transfer benchmark and the byte-oracle
tests both run on them.
"""
