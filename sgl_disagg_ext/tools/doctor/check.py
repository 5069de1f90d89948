"""The outcome of one check."""

from typing import Literal

from msgspec import Struct


class Check(Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str | None = None


def passed(name: str, detail: str) -> Check:
    return Check(name, "ok", detail)


def warned(name: str, detail: str, fix: str) -> Check:
    return Check(name, "warning", detail, fix)


def failed(name: str, detail: str, fix: str) -> Check:
    return Check(name, "failed", detail, fix)


def skipped(name: str, reason: str) -> Check:
    return Check(name, "skipped", reason)


def refused(name: str, error: Exception, otherwise: str) -> Check:
    """One of the backend's own refusals, with its fix, or with `otherwise` if it has none."""
    fix = getattr(error, "fix", "")
    return failed(name, str(error).removesuffix(fix).rstrip(". "), fix or otherwise)
