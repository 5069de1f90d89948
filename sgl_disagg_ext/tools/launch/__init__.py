"""Starts and supervises SGLang servers and the router, as subprocesses on this host."""
