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
    """The backend's own refusals are one sentence of cause, and mostly a fix after it."""
    cause, _, fix = str(error).partition(". ")
    return failed(name, cause.rstrip("."), fix or otherwise)
