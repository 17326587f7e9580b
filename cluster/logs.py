"""One log format for every process: text for a person, or a JSON object a line for a collector."""

import json
import logging
import sys
from datetime import UTC, datetime

from baton.protocol.settings.cluster import LogSettings

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime", "color_message"}


def wants_json(settings: LogSettings) -> bool:
    return settings.format == "json" or (settings.format == "auto" and not sys.stderr.isatty())


class _Lines(logging.Handler):
    def __init__(self, source: str, as_json: bool) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter())
        self._source = source
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC)
        level, message = record.levelname.lower(), self.format(record)
        extras = {k: v for k, v in vars(record).items() if k not in _STANDARD and k[0] != "_"}
        if self._as_json:
            stamp = time.isoformat(timespec="milliseconds")
            fields = {"time": stamp, "level": level, "source": self._source, "message": message}
            line = json.dumps(fields | extras, default=str)
        else:
            details = "".join(f" {key}={value!r}" for key, value in extras.items())
            line = f"{time.astimezone():%H:%M:%S} {level:7} {self._source}: {message}{details}"
        try:
            sys.stderr.write(line + "\n")  # looked up each time: a progress display swaps it
            sys.stderr.flush()
        except OSError:
            self.handleError(record)


def configure(settings: LogSettings, source: str) -> None:
    """Baton's own messages at the chosen level, and libraries' warnings."""
    handler = _Lines(source, wants_json(settings))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("baton").setLevel(settings.level.upper())
    logging.captureWarnings(True)
