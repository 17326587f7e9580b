"""Block hashes: the names under which KV is cached, routed and fetched.

Each hash covers the one before it, back to a root made from the fingerprint and the cache scope. So
equal hashes mean the same model, the same tenant and the same tokens from the first on.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

_DIGEST_BYTES = 16


def root_hash(fingerprint: str, cache_scope: bytes) -> bytes:
    return blake2b(fingerprint.encode() + b"\0" + cache_scope, digest_size=_DIGEST_BYTES).digest()


def block_hashes(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Hash each whole block of `tokens`, which follow the block (or root) hashed as `parent`."""
    packed = array("I", tokens)
    data, stride = packed.tobytes(), block_size * packed.itemsize
    hashes = []
    for end in range(stride, len(data) + 1, stride):
        parent = blake2b(parent + data[end - stride : end], digest_size=_DIGEST_BYTES).digest()
        hashes.append(parent)
    return hashes
