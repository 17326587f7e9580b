"""A small client for Baton's gRPC API."""

from baton.client.calls import AsyncClient, Client
from baton.client.connection import CallError, Connection

__all__ = ["AsyncClient", "CallError", "Client", "Connection"]
