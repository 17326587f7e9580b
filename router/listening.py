"""The fronts' sockets and certificate, with errors that say what to change."""

import socket
import ssl

from baton.protocol.addresses import resolve
from baton.protocol.errors import UserError
from baton.protocol.settings.router import AccessSettings, RouterSettings

BACKLOG = 4096


def listen(settings: RouterSettings, front: str, port: int) -> socket.socket:
    family, address = resolve(settings.host, port)
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UserError(
            f"cannot listen for {front} on {settings.host}:{port}: {cause}; "
            f"choose another --{front.lower()}-port or --host"
        ) from None
    # Connections inherit these, so the kernel ends those whose client is gone or takes nothing.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stall_ms = min(int(settings.limits.client_stall_s * 1000), (1 << 31) - 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
    return listener


def tls_context(settings: AccessSettings) -> ssl.SSLContext | None:
    cert, key = settings.tls_cert_file, settings.tls_key_file
    if cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UserError(f"cannot use {cert} and {key} for TLS: {error}") from None
    return context
