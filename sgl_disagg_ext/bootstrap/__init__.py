"""The service that records prefill topologies, and its client. Needs no torch or SGLang."""
