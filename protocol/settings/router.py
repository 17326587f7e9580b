"""Settings that routers read."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from baton.protocol.settings.section import Section

Port = Annotated[int, Field(ge=0, le=65535)]


class RoutingSettings(Section):
    disaggregate: Literal["auto", "always"] = "auto"
    """`auto` lets a decode worker prefill for itself where that is quicker and disturbs no one."""
    fetch_tokens: PositiveInt = 256
    """A worker reads a prefix from a peer's cache only if that saves at least this many tokens."""
    index_blocks: PositiveInt = 1 << 18
    """Most cached blocks that a router keeps track of, for each worker."""


class FailoverSettings(Section):
    silence_s: Annotated[float, Field(ge=1)] = 4.0
    """A worker that has said nothing for this long loses its requests to the others."""
    wait_s: PositiveFloat = 300.0
    """How long requests wait while no worker can serve. Allow for a replacement to load."""
    max_crashes: PositiveInt = 4
    """A request fails once this many workers were lost under it with no progress in between."""


class AdmissionSettings(Section):
    max_waiting: PositiveInt = 1024
    """Most requests that await a first token, for each worker. One API key can fill half."""


class LimitSettings(Section):
    body_bytes: PositiveInt = 8 << 20
    """The largest HTTP body or gRPC message."""
    choices: PositiveInt = 128
    """Most choices in one request: `n` times the number of prompts."""
    grammar_bytes: PositiveInt = 128 << 10
    """The largest JSON Schema, regex, grammar or list of tools to constrain a reply with."""
    unread_tokens: PositiveInt = 16_384
    """A stream whose client has fallen this many tokens behind is ended."""
    client_stall_s: PositiveFloat = 60.0
    """A client that takes this long to send its request, or reads nothing for it, is dropped."""


class AccessSettings(Section):
    api_keys_file: Path | None = None
    """A file of API keys, one a line, used beside `BATON_API_KEY`. Changes apply in a second."""
    admin_keys_file: Path | None = None
    """The same for the Admin service, beside `BATON_ADMIN_KEY`."""
    tls_cert_file: Path | None = None
    """A PEM certificate chain. With it, both fronts speak TLS only."""
    tls_key_file: Path | None = None
    """The certificate's PEM private key."""

    @model_validator(mode="after")
    def _tls_needs_both_files(self) -> Self:
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise ValueError("TLS needs both access.tls_cert_file and access.tls_key_file")
        return self


class RouterSettings(Section):
    host: str = "127.0.0.1"
    """The address that the gRPC and HTTP fronts listen on. Any but loopback needs API keys."""
    http_port: Port = 8000
    """The port of the OpenAI-compatible API, `/health` and `/metrics`."""
    grpc_port: Port = 50051
    """The port of the Inference and Admin services."""
    routing: RoutingSettings = RoutingSettings()
    failover: FailoverSettings = FailoverSettings()
    admission: AdmissionSettings = AdmissionSettings()
    limits: LimitSettings = LimitSettings()
    access: AccessSettings = AccessSettings()
