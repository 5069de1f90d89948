"""How the simulation reports a broken invariant."""


class Violation(BaseException):
    """Its text begins with the kind: late write, wrong bytes, stuck, leak, and so on.

    It is no `Exception`, because the shipped code turns those into a failed request or link.
    """


def require(condition, kind, detail):
    if not condition:
        raise Violation(f"{kind}: {detail}")
