"""A Hugging Face Hub on loopback."""

import contextlib
import importlib
import os
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

from huggingface_hub import close_session, constants


@contextlib.contextmanager
def mock_hub(home, **variables):
    """Yields a dict of pages, or of HTTP statuses, which it serves to the token `secret`.

    `variables` change the environment, in which `home` is HF_HOME and HF_TOKEN is that token.
    """
    pages = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            known = self.headers["Authorization"] == "Bearer secret"
            page = pages.get(self.path, 404) if known else 401
            status, body = (page, b"") if isinstance(page, int) else (200, page.encode())
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{zlib.crc32(body)}"')
            self.send_header("X-Repo-Commit", "c" * 40)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_"))
            and not name.upper().endswith("_PROXY")
        }
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment |= {"HF_HOME": str(home), "HF_TOKEN": "secret", **variables}
        # The client reads its variables when it is imported, and its proxy when it connects.
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.dict(vars(constants)),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(server.shutdown)
            stack.callback(close_session)
            close_session()
            importlib.reload(constants)
            yield pages
