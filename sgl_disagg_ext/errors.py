"""Errors whose message is written for the operator."""


class DisaggError(Exception):
    """A problem that the operator can fix. The command line prints it without a traceback."""


class ConfigError(DisaggError):
    """A flag, setting or installation that the backend cannot run with."""
