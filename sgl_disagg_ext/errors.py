"""Errors whose message is written for the operator."""


class DisaggError(Exception):
    """A problem that the operator can fix. The command line prints it without a traceback.

    Its message is the problem and then, if there is one, the `fix`.
    """

    def __init__(self, *args: object, fix: str = "") -> None:
        super().__init__(*([f"{args[0]}. {fix}"] if fix else args))
        self.fix = fix


class ConfigError(DisaggError):
    """A flag, setting or installation that the backend cannot run with."""


class LayoutError(DisaggError):
    """Two ranks whose buffers cannot be mapped onto each other."""


class ProtocolError(DisaggError):
    """A message or an index that breaks the protocol. Nothing has been touched because of it."""


class BootstrapError(DisaggError):
    """The service refused, or is not one of ours. Asking again will not help."""

    def __init__(self, *args: object, cause: int | str = "") -> None:
        super().__init__(*args)
        # The service's HTTP status; "version" or "daemon" if that is what the sides differ in;
        # "closed" if prefill's own port is; or "forbidden" for a host that is not allowed.
        self.cause = cause


class Unavailable(BootstrapError):
    """The service is down, or does not know the answer yet."""
