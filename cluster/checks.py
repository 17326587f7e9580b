"""What can be known to fail in a moment, checked before anything slow starts."""

import importlib.util
import platform
import socket

from baton.protocol.errors import UserError
from baton.protocol.settings import Settings


def check_platform() -> None:
    system, machine = platform.system(), platform.machine()
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        raise UserError(
            f"Workers move KV with NIXL, which needs Linux on x86-64 or ARM64, and this is {system} "
            f"on {machine}. Run the cluster in a Linux VM or container; clients can run anywhere."
        )
    if importlib.util.find_spec("nixl") is None:
        raise UserError("Workers move KV with NIXL, which is not installed: pip install nixl")


def check_ports(settings: Settings) -> None:
    if settings.http_port == settings.grpc_port != 0:
        raise UserError(f"--http-port and --grpc-port are both {settings.http_port}; change one.")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    for flag, port in (("--http-port", settings.http_port), ("--grpc-port", settings.grpc_port)):
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((settings.host, port))
            except OSError as error:
                raise UserError(
                    f"Cannot listen on {settings.host}:{port}: {error.strerror}. "
                    f"Choose another {flag} or --host."
                ) from None


def check_ray_address(address: str) -> None:
    """Ray itself would try a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535 or "/" in host:
        raise UserError(f"--ray-address must be the HOST:PORT of a Ray head, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise UserError(f"No Ray head answers at {address}: {error.strerror or error}.") from None
