"""How bytes get from one rank to another. The rest of the backend sees only `base.Wire`."""
