"""Settings that routers read."""

from typing import Literal

from baton.protocol.settings.section import Section


class RoutingSettings(Section):
    disaggregate: Literal["auto", "always"] = "auto"
    """`auto` lets a decode worker prefill for itself where that is quicker and disturbs no one."""


class RouterSettings(Section):
    host: str = "127.0.0.1"
    """The address that the gRPC and HTTP fronts listen on."""
    http_port: int = 8000
    grpc_port: int = 50051
    routing: RoutingSettings = RoutingSettings()
