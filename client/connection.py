"""How to reach a router, and what a failed call means."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from baton.protocol.errors import UserError

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class CallError(UserError):
    def __init__(self, message: str, code: grpc.StatusCode, retry_after_s: float | None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after_s = retry_after_s


@dataclass(frozen=True)
class Connection:
    address: str
    key: str | None = field(default=None, repr=False)
    tls: bool | str | Path = False  # True trusts the usual authorities; a path, that PEM file

    def __post_init__(self) -> None:
        if self.key and not (self.key.isascii() and self.key.strip().isprintable()):
            raise UserError("gRPC can send only keys of printable ASCII characters")

    @property
    def unreachable(self) -> str:
        return (
            f"No router answers at {self.address}. Check that it runs, that this is its gRPC port, "
            "and that its CA file is given if it uses TLS."
        )

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.key.strip()}"),) if self.key else ()

    def channel(self) -> grpc.Channel:
        if self.tls:
            return grpc.secure_channel(self.address, self._credentials(), _OPTIONS)
        return grpc.insecure_channel(self.address, _OPTIONS)

    def async_channel(self) -> grpc.aio.Channel:
        if self.tls:
            return grpc.aio.secure_channel(self.address, self._credentials(), _OPTIONS)
        return grpc.aio.insecure_channel(self.address, _OPTIONS)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn gRPC's errors into `CallError`."""
        try:
            yield
        except grpc.RpcError as error:
            call: Any = error
            trailers = {key: value for key, value in call.trailing_metadata() or ()}  # noqa: C416
            message, pushback = call.details(), trailers.get("grpc-retry-pushback-ms")
            if call.code() is grpc.StatusCode.UNAVAILABLE and "x-request-id" not in trailers:
                message = self.unreachable
            retry_after_s = int(pushback) / 1000 if pushback else None
            raise CallError(message, call.code(), retry_after_s) from None

    def _credentials(self) -> grpc.ChannelCredentials:
        try:
            roots = None if isinstance(self.tls, bool) else Path(self.tls).read_bytes()
        except OSError as error:
            raise UserError(f"cannot read the certificate {self.tls}: {error.strerror}") from None
        if roots is not None and b"-----BEGIN CERTIFICATE-----" not in roots:
            raise UserError(f"{self.tls} holds no PEM certificate")
        return grpc.ssl_channel_credentials(roots)
