"""The model's tokenizer: text to ids, and each id to the text or bytes that it stands for."""

import re
from pathlib import Path
from typing import Any

from baton.router.errors import Fault, RequestError

_CHARS_PER_TOKEN = 8  # above any usual text's mean

# Byte-level vocabularies spell a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}


class _Pieces(dict[int, str | bytes]):
    """What a token adds in mid-text. It is bytes if it holds only part of a character."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __missing__(self, token: int) -> str | bytes:
        # Some decoders drop the space that begins a text, so take the second of two copies.
        once, twice = (self._backend.decode([token] * n, False) for n in (1, 2))
        piece: str | bytes = twice[len(once) :]
        if "\ufffd" in once:
            spelling = self._backend.id_to_token(token)
            if byte := re.fullmatch("<0x(..)>", spelling):
                piece = bytes.fromhex(byte[1])
            elif all(char in _BYTE_OF for char in spelling):
                piece = bytes(_BYTE_OF[char] for char in spelling)
        self[token] = piece
        return piece


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.pretrained: Any = AutoTokenizer.from_pretrained(folder)
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special = frozenset(i for i, token in added.items() if token.special)
        self.pieces = _Pieces(self._backend)

    def encode(self, text: str, *, add_special_tokens: bool, limit: int) -> list[int]:
        """A text that is far over `limit` tokens is refused without reading all of it."""
        chars = limit * _CHARS_PER_TOKEN
        while True:
            # Unlike `encode`, the batch call lets go of the GIL.
            [encoding] = self._backend.encode_batch_fast(
                [text[:chars]], add_special_tokens=add_special_tokens
            )
            if chars >= len(text):
                return list(encoding.ids)
            if len(encoding) > limit + 64:  # the cut may have added a few
                message = f"the prompt is longer than the limit of {limit} tokens"
                raise RequestError(message, Fault.TOO_LONG, param="prompt")
            chars *= 2

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode_batch([tokens], False)[0])

    def token_bytes(self, token: int) -> bytes:
        piece = self.pieces[token]
        return piece.encode() if isinstance(piece, str) else piece

    def label(self, token: int) -> str:
        """A token as logprobs name it."""
        piece = self.pieces[token]
        return piece if isinstance(piece, str) else "bytes:" + "".join(f"\\x{b:02x}" for b in piece)
