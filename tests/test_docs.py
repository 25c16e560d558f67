import re
from pathlib import Path

import pytest

import copulahmm_jax as ch

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text(encoding="utf-8")
]


def examples_on(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = examples_on(page)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"ch": ch})


@pytest.mark.parametrize("module", [ch, ch.plot, ch.inference, ch.datasets])
def test_every_public_name_has_a_docstring_and_an_example(module):
    notebooks = [path.read_text(encoding="utf-8") for path in ROOT.glob("notebooks/*.py")]
    code = "\n".join([*notebooks, *(block for page in PAGES for block in examples_on(page))])
    prefix = re.escape(module.__name__.replace("copulahmm_jax", "ch"))
    assert [name for name in module.__all__ if not re.search(rf"{prefix}\.{name}\b", code)] == []
    # A dataclass or a named tuple without a docstring gets its signature for one.
    docstrings = {name: getattr(module, name).__doc__ or f"{name}(" for name in module.__all__}
    assert [name for name, text in docstrings.items() if text.startswith(f"{name}(")] == []
