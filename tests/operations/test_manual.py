"""The manual's tables say what the command does."""

import re
from pathlib import Path

from tensorsession_server.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def test_the_manual_has_every_flag_of_serve_with_its_default_and_meaning():
    rows = []
    for flag in main.commands["serve"].params:
        default = f"`{flag.default}`" if isinstance(flag.default, str) else "off" if flag.is_flag else "none"
        rows.append(f"| `{flag.opts[0]}` | {default} | {flag.help} |")
    listed = re.findall(r"^\| `--.*", (DOCS / "operations.md").read_text(), re.MULTILINE)
    assert listed == rows, "docs/operations.md needs these rows:\n" + "\n".join(rows)


def test_every_setting_has_the_variable_that_the_manual_says():
    for flag in main.commands["serve"].params:
        if flag.opts != ["--json"]:
            assert flag.envvar == "TENSORSESSION_" + flag.opts[0][2:].upper().replace("-", "_")


def test_the_manual_has_every_command():
    listed = re.findall(r"^\| `(\w+)[ `]", (DOCS / "cli.md").read_text().partition("\n## ")[0], re.MULTILINE)
    assert sorted(listed) == sorted(name for name, command in main.commands.items() if not command.hidden)
