import doctest
import importlib
import inspect
import pkgutil
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_eum as eum
from benchmarks import headlines
from benchmarks.__main__ import HUB_NAMES, NAMES
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "saved_models" / "README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]


BLOCKS = r"```python\n([^`]*(?:`[^`]+)*)```(?:\n\n```text\n((?s:.*?))```)?"
FRACTION = r"\d+\.\d*"


def check_alike(printed, shown):
    """Words, verdicts and whole numbers are equal, and a fraction is within a hundredth."""
    (words, figures), (shown_words, shown_figures) = (
        (re.sub(FRACTION, " ", text).split(), [float(one) for one in re.findall(FRACTION, text)])
        for text in (printed, shown)
    )
    assert words == shown_words, printed
    assert figures == pytest.approx(shown_figures, abs=0.0101), printed


@pytest.mark.parametrize("printed", ["0.560  holds, 20", "0.849  missed, 20", "0.849  holds, 21"])
def test_another_figure_verdict_or_count_is_noticed(printed):
    check_alike("0.85 holds, 20", "0.849  holds, 20")
    with pytest.raises(AssertionError):
        check_alike(printed, "0.849  holds, 20")


def assumed_names():
    """What the pages tell the reader to bring."""
    ((code, _),), names = re.findall(BLOCKS, (ROOT / "docs" / "choosing.md").read_text()), {}
    exec(code, names)
    return {name: names[name] for name in ("x", "y", "x_val", "y_val", "model")}


@pytest.mark.parametrize(
    "page",
    # That one needs KerasHub, and `tests/hub` runs it.
    [page for page in PAGES if "```python" in page.read_text() and page.name != "fine-tuning.md"],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {} if page == ROOT / "README.md" else assumed_names()
    for code, shown in re.findall(BLOCKS, page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        if shown:
            check_alike(printed, shown)


def documented():
    """Each module that the reference lists, and its public names."""
    for name in re.findall(r"automodule:: (.*)", (ROOT / "docs" / "api.md").read_text()):
        yield (module := importlib.import_module(name))
        own = (getattr(module, one) for one in module.__all__)
        yield from (one for one in own if not inspect.ismodule(one))


def test_the_reference_has_every_public_module():
    public = {one.name for one in pkgutil.iter_modules(eum.__path__) if one.name[0] != "_"}
    listed = {one.__name__.rpartition(".")[2] for one in documented() if inspect.ismodule(one)}
    assert listed == public | {"keras_eum"} and all(one.__doc__ for one in documented())


@pytest.mark.slow
def test_the_docstrings_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, names = doctest.DocTestRunner(verbose=False), {"eum": eum, "keras": keras, "np": np}
    found = (
        doctest.DocTestFinder(recurse=inspect.isclass(one)).find(one, globs=names)
        for one in documented()
    )
    examples = [test for tests in found for test in tests if test.examples]
    for example in examples:
        runner.run(example)
    assert len(examples) >= 25 and runner.failures == 0


@pytest.mark.slow
def test_the_recipe_for_litert_decides_as_the_model_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = assumed_names()
    for code, _ in re.findall(BLOCKS, (ROOT / "docs" / "gallery.md").read_text()):
        if "heads" not in code:
            exec(code, names)
    runner = tf.lite.Interpreter("decider.tflite")
    x = np.vstack([names["x_val"], np.full((1, 8), np.nan, "float32")])
    runner.resize_tensor_input(runner.get_input_details()[0]["index"], x.shape)
    runner.allocate_tensors()
    runner.set_tensor(runner.get_input_details()[0]["index"], x)
    runner.invoke()
    found = runner.get_tensor(runner.get_output_details()[0]["index"])
    np.testing.assert_array_equal(found[:-1], names["frozen"](x[:-1]))
    assert np.isnan(found[-1]) and 0.05 < found[:-1].mean() < 0.3


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\(([^)#:=]*)(?:#([^)]*))?\)", page.read_text())
    ]
    assert len(links) > 20
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, one) for path, one in links if one and one not in anchors_of(path)] == []


def test_every_benchmark_has_its_place():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in NAMES + HUB_NAMES if f"<!-- /{name} -->" not in text] == []


def test_the_headlines_are_those_of_the_records():
    block = f"<!-- headlines -->\n{headlines.report()}\n<!-- /headlines -->"
    assert block in (ROOT / "README.md").read_text()


def test_the_headlines_call_a_tie_what_the_results_call_noise():
    assert f"under about {headlines.TIE} are noise" in (ROOT / "docs" / "results.md").read_text()
