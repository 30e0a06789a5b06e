import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_settings_page_is_up_to_date():
    made = subprocess.check_output([sys.executable, DOCS / "make_settings.py"], text=True)
    assert made == (DOCS / "settings.md").read_text()
