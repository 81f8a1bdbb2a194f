"""Restrict the annotation server to the user who started it."""

import secrets

from flask import Flask, Response, abort, redirect, request
from werkzeug.wrappers import Response as BaseResponse

COOKIE_NAME = "vgcn_token"
LOOPBACK_HOSTS = ["127.0.0.1", "localhost"]  # With any port, which an SSH tunnel may change.
MAX_REQUEST_BYTES = 2**22
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessGuard:
    """Token authentication, and the checks against DNS rebinding and cross-site requests.

    Attributes:
        token: The secret in the printed URL. The first request exchanges it for a cookie.
        launch_token: A single-use secret for the browser's command line, which other users of the
            machine can read.
        url_prefix: The random path of the app and of its cookie. Cookies ignore the port, so with
            a known path the browser would send the cookie to any other server on loopback.
    """

    def __init__(self) -> None:
        self.token, self.launch_token = secrets.token_urlsafe(), secrets.token_urlsafe()
        self.url_prefix = f"/{secrets.token_hex(8)}"

    def register_hooks(self, app: Flask) -> None:
        app.config.update(TRUSTED_HOSTS=LOOPBACK_HOSTS, MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES)
        app.before_request(self._authenticate_request)
        app.after_request(_add_response_headers)

    def _authenticate_request(self) -> BaseResponse | None:
        origin = f"http://{request.host}"  # Raises for a host that is not in TRUSTED_HOSTS.
        # Browsers omit Origin only from GET and HEAD requests.
        default_origin = origin if request.method in ("GET", "HEAD") else None
        if request.headers.get("Origin", default_origin) != origin:
            abort(403, f"The Origin header must be {origin}.")
        if request.path == "/" and self._consume_token(request.args.get("token", "")):
            response = redirect(f"{self.url_prefix}/")
            response.set_cookie(
                COOKIE_NAME, self.token, path=self.url_prefix, httponly=True, samesite="Lax"
            )
            return response
        if not _is_equal(request.cookies.get(COOKIE_NAME, ""), self.token):
            abort(403, "The token is missing or expired. Open the URL that vgcn annotate printed.")
        return None

    def _consume_token(self, token: str) -> bool:
        """Return whether ``token`` is valid, and invalidate it if it is `launch_token`."""
        if _is_equal(token, self.launch_token):
            self.launch_token = secrets.token_urlsafe()
            return True
        return _is_equal(token, self.token)


def _is_equal(text: str, secret: str) -> bool:
    return secrets.compare_digest(text.encode(errors="replace"), secret.encode())


def _add_response_headers(response: Response) -> Response:
    response.headers.update(RESPONSE_HEADERS)
    return response
