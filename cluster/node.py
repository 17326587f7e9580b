"""How a node's workers and its probes talk, through files, so that no Ray head is needed.

Each worker keeps its phase in a file of its own. A cordon file tells all workers, and any that land
on the node later, that it is about to stop.
"""

import time
from contextlib import suppress
from pathlib import Path

from baton.protocol.errors import UserError

_FRESH_S = 10  # an older phase file is that of a dead or frozen worker
_POLL_S = 0.1


class NodeFolder:
    def __init__(self, path: Path) -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot use node.folder={path}: {error.strerror}.") from None
        self._path = path

    def post(self, worker: str, phase: str) -> None:
        self._write(f"{worker}.phase", phase)

    def check_ready(self) -> None:
        if self.handover_left_s() is not None:
            raise UserError("This node is being drained.")
        if "ready" not in (phases := self._phases()):
            raise UserError(f"No worker here is serving. Workers: {', '.join(phases) or 'none'}.")

    def drain(self, handover_s: float) -> None:
        """Returns when no worker here holds a request or a lease."""
        self._write("cordon", str(time.time() + handover_s))
        while {"ready", "draining"} & set(self._phases()):
            time.sleep(_POLL_S)

    def lift_cordon_from_before(self, node_started_at: float) -> None:
        """A pod's folder outlasts a restart of its container, which is a new Ray node."""
        with suppress(FileNotFoundError):
            if (self._path / "cordon").stat().st_mtime < node_started_at:
                (self._path / "cordon").unlink()

    def handover_left_s(self) -> float | None:
        """How long workers may still serve. None if the node is not cordoned."""
        cordon = self._path / "cordon"
        return float(cordon.read_text()) - time.time() if cordon.exists() else None

    def _phases(self) -> list[str]:
        since = time.time() - _FRESH_S
        files = self._path.glob("*.phase")
        return [file.read_text() for file in files if file.stat().st_mtime > since]

    def _write(self, name: str, text: str) -> None:
        draft = self._path / f"{name}.draft"
        draft.write_text(text)
        draft.replace(self._path / name)
