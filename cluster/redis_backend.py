"""The store's keys in Redis, under `baton:{CLUSTER_NAME}:`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from baton.cluster.store import StoreUnavailable
from baton.protocol.errors import UserError

_TIMEOUT_S = 2


class RedisBackend:
    def __init__(self, url: str, cluster_name: str, password: str | None = None) -> None:
        self._prefix = f"baton:{{{cluster_name}}}:"
        try:
            self._redis = redis.Redis.from_url(
                url,
                password=password,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 1),  # once, for a connection from before a restart
            )
        except ValueError:
            raise UserError("redis_url must look like redis://[:PASSWORD@]HOST:PORT/DB.") from None

    def read(self, *keys: str) -> list[bytes | None]:
        with _explained():
            return cast(list[bytes | None], self._redis.mget(self._prefix + key for key in keys))

    def write(
        self, key: str, value: bytes, *, given: Mapping[str, bytes | None], ttl_s: float | None
    ) -> bool:
        guards = [self._prefix + guard for guard in given]
        with _explained(), self._redis.pipeline() as transaction:
            try:
                transaction.watch(*guards)  # type: ignore[no-untyped-call]
                if transaction.mget(guards) != list(given.values()):
                    return False
                transaction.multi()
                ttl_ms = math.ceil(ttl_s * 1000) if ttl_s else None
                transaction.set(self._prefix + key, value, px=ttl_ms)
                transaction.execute()
            except redis.WatchError:
                return False
            return True


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except redis.AuthenticationError:
        raise StoreUnavailable(
            "Redis refused the password (redis_url or redis_password)."
        ) from None
    except redis.RedisError as error:
        raise StoreUnavailable(f"Redis is unavailable: {error}") from None
