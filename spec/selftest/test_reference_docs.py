"""The examples in the pages on the reference and on training run, and their adapters pass."""

import re
from pathlib import Path

import pytest

from attnspec.checker import check_target
from attnspec.result import Options

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("reference", "training")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_does_what_the_page_says(name, tmp_path):
    if "import attnspec" in EXAMPLES[name]:
        (tmp_path / "adapter.py").write_text(EXAMPLES[name], "utf-8")
        assert check_target(str(tmp_path / "adapter.py"), Options(strict=True)).verdict == "pass"
    else:
        exec(EXAMPLES[name], {})  # it makes its own assertions
