"""The report: its figures are the summary's, it stands alone, and names in it stay text."""

import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import pytest

from amc.report.page import render
from amc.report.summary import Drop, Episode, Metrics, Summary

ORIGINAL = Metrics(300_000_000, None, 3_500_000, 0.72, 1.0, 0.0, latency=0.009)
PRUNED = Metrics(150_000_000, None, 2_100_000, 0.655, 0.8, 0.25, latency=0.005)
SMALLER = replace(ORIGINAL, flops=149_000_000, score=0.6, latency=None, resolution=[160, 128])
SUMMARY = Summary(
    models={"original": ORIGINAL, "resolution": SMALLER, "pruned": PRUNED},
    metric="mAP",
    measured_on="test",
    samples=1000,
    widths={"stem": (24, 32), "head": (320, 1280)},
    frozen={"fc": "the model's output", "aux": "the model's output"},
    counts={},
    seconds={"search": 30.0, "recover": 15.0, "total": 50.0},
    budget={"flops": 150_000_000},
    runtime="ONNX Runtime, 1 thread, batch 1",
    drop=Drop(6.5, 4.4, 8.6, 4400),
    baselines={"uniform": 0.5, "sensitivity": 0.3},
    curve={"original": [ORIGINAL], "AMC": [PRUNED, replace(PRUNED, flops=90_000_000)]},
)
EPISODES = [Episode(0.4 - i / 100, 1, 0.0, [24, 320]) for i in range(12)]


class Page(HTMLParser):
    """What a browser would see: the elements, and the text of the body and of each chart."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self.charts = [], [], []
        self.feed(html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "svg":
            self.charts.append([])

    def handle_data(self, data):
        if (data := " ".join(data.split())) and self.lasttag != "style":
            (self.charts[-1] if self.lasttag == "text" else self.texts).append(data)


def test_it_gives_the_runs_figures():
    page = Page(render("net", SUMMARY, EPISODES, "amc train --flops 0.5"))
    for expected in (
        "at most 150.00 M FLOPs",
        "mAP 65.5% from 72.0% measured speed-up 1.80× 9 ms to 5 ms",
        "parameters 2.10 M 60.0% of 3.50 M",
        "6.5 points (95% interval: 4.4 to 8.6). About 4,400 samples",
        "160×128 the original on a smaller input 60.0% - - 149.00 M",
        "pruned 65.5% 1.80× 5 ms 150.00 M 2.10 M 0.25",
        "Measured on 1,000 samples of the test data. Timed in ONNX Runtime, 1 thread, batch 1.",
        "mAP against FLOPs",
        "stem 24/32 head 320/1280",
        "the model's output fc, aux",
        "50.0 s in all. search 30.0 s recover 15.0 s",
        "amc train --flops 0.5",
    ):
        assert expected in page.text
    bars = [attributes["style"] for tag, attributes in page.elements if tag == "i"]
    assert bars == ["width:75.0%", "width:25.0%", "width:100.0%", "width:50.0%"]
    curve, search = map(set, page.charts)
    assert {"original", "AMC", "FLOPs", "300 M"} <= curve
    assert {"uniform", "sensitivity", "episode"} <= search


def test_names_stay_text_and_nothing_is_fetched(recwarn):
    name = '</svg><script src="x.js">$x^$ 層 & {{ 1 }}'
    summary = replace(
        SUMMARY,
        metric=name,
        widths={f"{name}{i}": (1, 2) for i in range(300)},
        frozen={name: name},
        runtime=name,
        baselines={name: 0.5},
        curve={name: [PRUNED]},
    )
    page = Page(render(name, summary, EPISODES, name))
    plain = Page(render("net", SUMMARY, EPISODES, "amc train"))
    assert {tag for tag, _ in page.elements} == {tag for tag, _ in plain.elements}
    assert f"{name}299" in page.texts and all(name in chart for chart in page.charts)
    assert not recwarn
    for tag, attributes in page.elements:
        assert tag not in ("script", "link", "img", "image", "iframe")
        assert all(v.startswith("#") for k, v in attributes.items() if k.endswith(("href", "src")))


@pytest.mark.parametrize(
    ("budget", "changes", "axes"),
    [
        ({"latency": 5_000_000}, {}, "mAP against latency"),
        ({"latency": 5_000_000}, {"latency": None}, "mAP against FLOPs"),
        ({"params": 2_100_000}, {"score": None}, "agreement against parameters"),
        ({}, {"score": None, "agreement": None}, "divergence against FLOPs"),
    ],
)
def test_the_curve_uses_the_budgeted_cost_and_the_best_measure_known(budget, changes, axes):
    models = {"original": replace(ORIGINAL, **changes), "pruned": replace(PRUNED, **changes)}
    summary = replace(SUMMARY, models=models, budget=budget, curve={"AMC": []})
    page = Page(render("net", summary, [], ""))
    assert axes in page.text
    assert ("it is not accuracy" in page.text) == axes.startswith("agreement")
    assert ("speed-up" in page.text) == ("latency" not in changes)


def test_the_barest_summary_leaves_sections_out():
    alone = Metrics(1, None, 1, None, None, 0.0)
    page = Page(
        render("net", Summary({"pruned": alone}, "", "synthetic", 2, {}, {}, {}, {}), [], "")
    )
    assert "no accuracy is claimed" in page.text and "None" not in page.text
    assert [tag for tag, _ in page.elements].count("h2") == len(page.charts) == 0


def test_matplotlibs_settings_neither_matter_nor_change(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    usual = render("net", SUMMARY, EPISODES, "")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        assert render("net", SUMMARY, EPISODES, "") == usual
        assert dict.__eq__(matplotlib.rcParams, before)
