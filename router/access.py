"""Who may call. Keys are kept only as digests, and key files are read again while serving."""

import logging
import os
import re
from hashlib import sha256
from pathlib import Path

from baton.protocol.addresses import is_loopback
from baton.protocol.errors import UserError
from baton.protocol.settings.router import AccessSettings, RouterSettings
from baton.router.errors import Fault, RequestError
from baton.router.listening import tls_context

_log = logging.getLogger(__name__)

_COMMENT = re.compile(r"(^|\s)#.*")


def _digest(key: str) -> bytes:
    return sha256(key.strip().encode(errors="replace")).digest()


def read_keys(file: Path | None) -> list[str]:
    text = file.read_text(encoding="utf-8-sig") if file else ""
    return [key for line in text.splitlines() if (key := _COMMENT.sub("", line).strip())]


class Keys:
    def __init__(self, variable: str, file: Path | None) -> None:
        key = os.environ.get(variable, "").strip()
        self._fixed = {_digest(key)} if key else set()
        self._file, self._unreadable = file, False
        self.configured = bool(key or file)  # an emptied file lets no one in
        try:
            self.digests = self._read()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise UserError(f"cannot read the keys in {file}: {cause}") from None

    def refresh(self) -> None:
        try:
            self.digests, self._unreadable = self._read(), False
        except (OSError, UnicodeError):
            if not self._unreadable:
                _log.warning("cannot read %s; its last keys stay in use", self._file)
            self._unreadable = True

    def _read(self) -> set[bytes]:
        return self._fixed | set(map(_digest, read_keys(self._file)))


class Access:
    def __init__(self, settings: AccessSettings) -> None:
        self.api = Keys("BATON_API_KEY", settings.api_keys_file)
        self.admin = Keys("BATON_ADMIN_KEY", settings.admin_keys_file)
        if self.api.digests & self.admin.digests:
            raise UserError("the admin key is also an API key; give Admin a key of its own")

    def refresh(self) -> None:
        self.api.refresh()
        self.admin.refresh()

    def tenant(self, authorization: str) -> bytes:
        """The caller's identity: 32 bytes, the same for all callers if there are no keys."""
        if not self.api.configured:
            return bytes(32)
        if (digest := _bearer(authorization)) in self.api.digests:
            return digest
        raise RequestError("send a valid API key, as 'Authorization: Bearer KEY'", Fault.BAD_KEY)

    def check_admin(self, authorization: str) -> None:
        if not self.admin.configured and self.api.configured:
            message = "Admin is off: start the router with BATON_ADMIN_KEY as well as API keys"
            raise RequestError(message, Fault.BAD_KEY)
        if self.admin.configured and _bearer(authorization) not in self.admin.digests:
            raise RequestError("Admin needs a valid admin key; set BATON_ADMIN_KEY", Fault.BAD_KEY)


def check_access(settings: RouterSettings) -> Access:
    """Refuse settings that would leave a router open. It is quick, so call it before slow steps."""
    access = Access(settings.access)
    if not access.api.configured and not is_loopback(settings.host):
        raise UserError(
            f"the host {settings.host!r} can be reached from other machines, so it needs API keys: "
            "set BATON_API_KEY or access.api_keys_file"
        )
    tls_context(settings.access)
    return access


def _bearer(authorization: str) -> bytes:
    scheme, _, key = authorization.partition(" ")
    return _digest(key if scheme.lower() == "bearer" else "")
