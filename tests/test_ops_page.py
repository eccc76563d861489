import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_page_of_ops_is_current():
    current = subprocess.check_output([sys.executable, ROOT / "scripts" / "generate-ops-page", "--print"], text=True)

    assert "`MapClear`" in current
    assert (ROOT / "docs" / "ops.md").read_text() == current, "run scripts/generate-ops-page"
