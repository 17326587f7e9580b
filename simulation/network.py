"""How long things take between processes. This network is sound; a subclass need not be."""

from dataclasses import dataclass


@dataclass
class Network:
    latency_s: float = 0.0005
    kv_bytes_per_s: float = 25e9

    def link_delays(self) -> list[float]:
        """The delay of each copy of a message on a router's stream, which keeps their order."""
        return [self.latency_s]

    def lease_delays(self, sender: str, receiver: str) -> list[float]:
        """The delay of each copy of a lease message that arrives."""
        return [self.latency_s]

    def read(self, reader: str, lender: str, size_bytes: int) -> tuple[float, bool]:
        """How long a read takes, and whether it succeeds."""
        return self.latency_s + size_bytes / self.kv_bytes_per_s, True
