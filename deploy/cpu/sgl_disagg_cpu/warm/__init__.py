"""Starts SGLang's processes by forking one that has already imported SGLang."""
