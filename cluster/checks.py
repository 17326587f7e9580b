"""What can be known to fail in a moment, checked before anything slow starts."""

import importlib.util
import platform
import socket

from baton.protocol.errors import UserError
from baton.protocol.settings import Settings
from baton.router.access import check_access
from baton.router.listening import listen


def check_platform() -> None:
    system, machine = platform.system(), platform.machine()
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        raise UserError(
            f"Workers move KV with NIXL, which needs Linux on x86-64 or ARM64, and this is "
            f"{system} on {machine}. Run the cluster in a Linux VM or container."
        )
    if importlib.util.find_spec("nixl") is None:
        raise UserError("Workers move KV with NIXL, which is not installed: pip install nixl")


def reserve_fronts(settings: Settings) -> list[socket.socket]:
    """Check the router's keys and ports. Keep the ports from Ray, which picks its own at random.

    A socket that is bound but does not listen still lets the router bind.
    """
    check_access(settings)
    with (
        listen(settings, "HTTP", settings.http_port) as http,
        listen(settings, "gRPC", settings.grpc_port) as grpc,
    ):
        addresses = [(front.family, front.getsockname()) for front in (http, grpc)]
    holders = []
    for family, address in addresses:
        holders.append(holder := socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
    return holders


def check_ray_address(address: str) -> None:
    """Ray itself would try a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535 or "/" in host:
        raise UserError(f"--ray-address must be the HOST:PORT of a Ray head, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise UserError(f"No Ray head answers at {address}: {error.strerror or error}.") from None
