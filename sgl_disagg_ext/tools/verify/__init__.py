"""Checks a disaggregated endpoint's tokens and log-probabilities against a reference."""
