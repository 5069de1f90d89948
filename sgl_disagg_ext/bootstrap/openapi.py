"""Describes routes whose bodies are msgspec types, which FastAPI cannot see into."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import FastAPI, Response

from sgl_disagg_ext.bootstrap.guard import OPEN_PATHS
from sgl_disagg_ext.bootstrap.schema import Problem
from sgl_disagg_ext.protocol.topology import Identifier

_REFERENCE = "#/components/schemas/{name}"


class Operations:
    def __init__(self, app: FastAPI, secured: bool) -> None:
        self._app = app
        self._secured = secured
        self._schemas: dict[str, Any] = {}
        generate = app.openapi

        def with_components() -> dict[str, Any]:
            token = {"token": {"type": "http", "scheme": "bearer"}}
            return generate() | {"components": {"schemas": self._schemas, "securitySchemes": token}}

        app.openapi = with_components  # type: ignore[method-assign]

    def route(
        self,
        method: str,
        path: str,
        body: Any = None,
        reply: Any = None,
        errors: tuple[int, ...] = (),
    ) -> Callable[[Any], Any]:
        text = {"text/plain": {"schema": {"type": "string"}}}
        success = {"description": "Success", "content": self._content(reply) if reply else text}
        extra: dict[str, Any] = {"responses": {"200": success}}
        if body is not None:
            extra["requestBody"] = {"required": True, "content": self._content(body)}
            errors += (413, 422, 503)
        for name in re.findall("{(.+)}", path):
            shape = msgspec.json.schema(Identifier)
            extra["parameters"] = [{"name": name, "in": "path", "required": True, "schema": shape}]
        if self._secured and path not in OPEN_PATHS:
            extra["security"] = [{"token": []}]
            errors += (401,)
        for status in errors:
            extra["responses"][str(status)] = {
                "description": "Refused",
                "content": self._content(Problem),
            }
        return self._app.api_route(
            path, methods=[method], openapi_extra=extra, response_class=Response
        )

    def _content(self, kind: Any) -> dict[str, Any]:
        (shape,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
        self._schemas |= components
        return {"application/json": {"schema": shape}}
