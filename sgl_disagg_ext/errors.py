"""Errors whose message is written for the operator."""


class DisaggError(Exception):
    """A problem that the operator can fix. The command line prints it without a traceback."""


class ConfigError(DisaggError):
    """A flag, setting or installation that the backend cannot run with."""


class LayoutError(DisaggError):
    """Two ranks whose buffers cannot be mapped onto each other."""


class ProtocolError(DisaggError):
    """A message or an index that breaks the protocol. Nothing has been touched because of it."""
