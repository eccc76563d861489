"""The server's log: one line for each event on standard error, as text or as JSON."""

from __future__ import annotations

import json
import logging
from datetime import datetime, timezone
from typing import Any

import grpc

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")[:-6] + "Z"


def _extras(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            event["exception"] = self.formatException(record.exc_info)
        return json.dumps(_extras(record) | event, default=str)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = [f"{name}={json.dumps(value, default=str)}" for name, value in _extras(record).items()]
        return " ".join([_time(record), record.levelname, record.message, *fields])


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a client leaves while its reply or its error is being sent, which is no fault."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def start_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    number: int = getattr(logging, level.upper())
    logging.basicConfig(level=max(number, logging.WARNING), handlers=[handler], force=True)  # for libraries
    logging.getLogger("tensorsession_server").setLevel(number)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
    logging.captureWarnings(True)
