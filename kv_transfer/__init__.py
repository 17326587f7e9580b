"""Moves KV blocks between workers under leases. Only this package imports NIXL."""
