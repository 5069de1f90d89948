"""Checks a machine and a live pair, and gives each fault its fix."""
