"""Control messages and the two state machines. No I/O: the caller supplies it, and the time."""
