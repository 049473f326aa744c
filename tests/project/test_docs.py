import re
import runpy

import keras
import pytest
from sklearn.datasets import make_classification

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "saved_models" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))


def assumed_names(rows=1500):
    """What the pages tell the reader to bring."""
    x, y = make_classification(rows, 8, weights=[0.85], random_state=0)
    x, third = x.astype("float32"), rows // 3
    model = keras.Sequential([keras.Input((8,), name="features"), keras.layers.Dense(1, "sigmoid")])
    return {"x": x[third:], "y": y[third:], "x_val": x[:third], "y_val": y[:third], "model": model}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
@pytest.mark.slow
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page.name, "exec"), assumed_names())


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert len(links) > 20
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_api_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert maker["PAGE"].read_text() == maker["render"](), "Run `python docs/make_api.py`."
