"""Reads servers' flags and variables from what people keep them in, for `check` and `plan`."""
