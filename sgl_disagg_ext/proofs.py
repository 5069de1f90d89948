"""Shows that a party knows a secret, without sending the secret."""

import hashlib
import hmac
import secrets

import msgspec

_OWNER_DIGITS = 24


def new_nonce() -> str:
    return secrets.token_hex(16)


def prove(secret: str | None, purpose: str, *subjects: str) -> str:
    """A proof is good only for its purpose and subjects. No secret counts as an empty one."""
    statement = msgspec.msgpack.encode([purpose, *subjects])
    return hmac.new((secret or "").encode(), statement, hashlib.sha256).hexdigest()


def are_equal(given: str, expected: str) -> bool:
    """The time that this takes says nothing of `expected`."""
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def new_instance_id(key: str) -> str:
    """The id begins with a digest of the server's key, so a service needs no record of owners."""
    return prove(key, "owner")[:_OWNER_DIGITS] + secrets.token_hex(4)


def owns(key: str, instance: str) -> bool:
    return bool(key) and are_equal(instance[:_OWNER_DIGITS], prove(key, "owner")[:_OWNER_DIGITS])
