"""The manual: its links, paths and names exist, its commands parse, and the tutorial runs."""

import ast
import inspect
import pkgutil
import re
import runpy
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from support import ROOT
from support.manual import commands, snippets, text

import amc
from amc.cli import main
from amc.cli.parsing import parse
from amc.exporting.formats.base import Exported

pytestmark = pytest.mark.usefixtures("short_plans")

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

NOT_CODE = {"amc/ChannelPruning-v0", "amc.lock", "amc.preprocessing", "amc.weights_sha256"}
ADAPTER = """
    build data test_data forward divergence is_logits labels score metric leave_alone
    input_size mean std crop_pct crop_mode interpolation transform
"""
MEMBERS = {
    amc.Adapter: ADAPTER,
    amc.Result: "model original settings summary kept episodes resolution save",
    amc.Compressed: "model size summary save",
    Exported: "path bytes difference seconds",
}
ARGUMENTS = {
    amc.prune: ("model data", "test_data weights input_size mean std out resume"),
    amc.finetune: ("path data", "test_data model weights out resume"),
    amc.compress: ("source data", "test_data model weights input_size mean std"),
    amc.export: ("path data", "model weights out formats int8"),
    amc.load: ("path model", ""),
}


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@each_page
def test_commands_parse_and_snippets_use_public_names(page):
    for words in commands(page):
        assert type(parse(words)).__name__.lower() == words[0]
    for node in (node for code in snippets(page) for node in ast.walk(ast.parse(code))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "amc":
            assert node.attr in amc.__all__


@each_page
def test_paths_and_dotted_names_exist(page):
    paths = re.findall(
        r"[` ]((?:amc|envs|agents|tests|benchmarks|examples)/[\w./-]*[\w/])", text(page)
    )
    assert [path for path in set(paths) - NOT_CODE if not (ROOT / path).exists()] == []
    for name in set(re.findall(r"(?:`|from )(amc(?:\.\w+)+)", text(page))) - NOT_CODE:
        assert pkgutil.resolve_name(name)


@pytest.mark.parametrize("kind", MEMBERS, ids=lambda kind: kind.__name__)
def test_classes_keep_their_documented_members(kind):
    declared = [field.name for field in fields(kind)] if kind is not amc.Adapter else []
    assert set(MEMBERS[kind].split()) <= {*dir(kind), *declared}


@pytest.mark.parametrize("verb", ARGUMENTS, ids=lambda verb: verb.__name__)
def test_functions_keep_their_documented_arguments(verb):
    positional, keywords = map(str.split, ARGUMENTS[verb])
    names = list(inspect.signature(verb).parameters)
    assert names[:2] == positional and set(keywords) <= set(names)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text(PAGES[0])] == []


def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    tutorial = ROOT / "docs/tutorial.md"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    runpy.run_path("examples/shapes.py")["main"](images=40, epochs=15)
    shorter = {
        "train": "--episodes 4",
        "inspect": "--runtime torch",
        "compress": "--agent threshold",
    }
    for words in commands(tutorial):
        assert main([*words, *shorter.get(words[0], "").split()]) == 0, capsys.readouterr().err
    [code] = snippets(tutorial)
    exec(code, found := {})
    assert found["scores"].shape == (1, 5) and Path("shapes.amcz").stat().st_size <= 20_000
    assert Path("checkpoints/shapes-finetuned/model.int8.onnx").exists()
