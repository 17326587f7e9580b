"""Host names and addresses, as every part that listens treats them."""

import socket
from ipaddress import ip_address
from typing import Any

from baton.protocol.errors import UserError


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"the host {host!r} is not an address or a known name") from None
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
    return family, address


def is_loopback(host: str) -> bool:
    return ip_address(resolve(host, 0)[1][0]).is_loopback


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
