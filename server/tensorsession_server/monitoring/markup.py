"""HTML and SVG in which all text is escaped, since only `tag` can make markup."""

from __future__ import annotations

from html import escape


class Markup(str):
    __slots__ = ()


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """`element` is a name, then any classes after dots: "td.number". A child that is None or "" is left out."""
    name, *classes = element.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, Markup) else escape(str(each)) for each in children if each is not None)
    return Markup(f"<{name}{pairs}>" if name in ("meta", "link") else f"<{name}{pairs}>{inner}</{name}>")
