"""How the simulation reports a broken invariant."""


class Violation(Exception):
    """Its text begins with the kind: late write, wrong bytes, stuck, leak or needless failure."""


def require(condition, kind, detail):
    if not condition:
        raise Violation(f"{kind}: {detail}")
