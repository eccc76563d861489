"""The status page. `views.py` reads the server's state, the templates draw it, and `status.js` keeps it fresh."""

from __future__ import annotations

from typing import Any

import jinja2

from tensorsession import __version__
from tensorsession._protocol.text import format_bytes
from tensorsession_server.monitoring import names, readings
from tensorsession_server.monitoring.page import charts, views

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(
    version=__version__, charts=charts, names=names, readings=readings, STALLED=views.STALLED_SECONDS
)
_TEMPLATES.filters.update(bytes=format_bytes, age=readings.format_age, rate=readings.format_rate, grouped="{:,}".format)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
