"""JSON Lines logging to standard error. Prompts and arguments are logged only with `log_content`."""

import json
import logging
import traceback
from datetime import UTC, datetime

_logger = logging.getLogger("surecall.server")


def log_event(event: str, **fields: object) -> None:
    _logger.info(event, extra={"fields": fields})


def configure_json_logging(log_content: bool) -> None:
    """Replace the root logger's handlers, so that library logs and warnings are JSON too."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(log_content))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)


class JsonFormatter(logging.Formatter):
    def __init__(self, log_content: bool) -> None:
        super().__init__()
        self._log_content = log_content

    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            # Only records from `log_event` have `fields`.
            **getattr(record, "fields", {"logger": record.name}),
        }
        exception = record.exc_info[1] if record.exc_info else None
        if exception:
            entry["exception"] = type(exception).__name__
            frames = traceback.extract_tb(exception.__traceback__)
            entry["traceback"] = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
            if self._log_content:  # an exception's text often quotes user data
                entry["exception_text"] = str(exception)
        return json.dumps(entry)
