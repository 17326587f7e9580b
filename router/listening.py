"""The fronts' sockets and certificate, with errors that say what to change."""

import socket
import ssl
from ipaddress import ip_address
from typing import Any

from baton.protocol.errors import UserError
from baton.protocol.settings.router import AccessSettings, RouterSettings

BACKLOG = 4096


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"the host {host!r} is not an address or a known name") from None
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
    return family, address


def is_loopback(host: str) -> bool:
    return ip_address(_resolve(host, 0)[1][0]).is_loopback


def listen(settings: RouterSettings, front: str, port: int) -> socket.socket:
    family, address = _resolve(settings.host, port)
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
