"""The run folder: what is saved loads again exactly, and anything else is refused with a cause."""

import copy
import hashlib
import json
import shutil
import struct
from pathlib import Path

import pytest
import torch
from support import FIXTURES
from support.awkward_net import INPUTS, Net
from torch import nn

import amc
from amc.envs.adapters import resolve
from amc.report.summary import Episode, Metrics, Summary
from amc.storage.changes import weights_hash
from amc.storage.files import check_writable

VERSION_1 = FIXTURES / "run-v1"


def make_result():
    torch.manual_seed(0)
    original, pruned = Net().eval(), Net(4, bias=True)
    pruned(INPUTS)
    figures = Metrics(flops=1, thop_flops=None, params=1, score=None, agreement=1, divergence=0)
    summary = Summary({"pruned": figures}, "top-1", "held-out", 2, {"conv": (4, 6)}, {}, {}, {})
    episodes = [Episode(error=0.5, flops=1, reward=0.0, widths=[4])] * 2
    kept = {"conv": [0, 1, 3, 4]}
    saved = pruned.eval(), original, resolve(original), kept, None, None
    return amc.Result(*saved, amc.Settings(), summary, episodes, "flops50")


@pytest.fixture
def result():
    return make_result()


@pytest.fixture
def run(result, tmp_path):
    return result.save(tmp_path / "run")


def test_a_run_loads_onto_an_untrained_module_without_changing_it(result, run):
    untrained = Net()
    before = copy.deepcopy(untrained)
    loaded = amc.load(run, model=untrained)

    assert torch.equal(loaded(INPUTS), result.model(INPUTS))
    assert repr(loaded) == repr(result.model)
    assert (loaded.norm.normalized_shape, loaded.sizes) == ((4,), {0: (4, float("inf"))})
    assert loaded.first.weight is loaded.second.weight
    assert loaded.state_dict().keys() == result.model.state_dict().keys()
    assert not any(module.training for module in loaded.modules())
    assert [n for n, p in loaded.named_parameters() if not p.requires_grad] == ["head.bias"]
    assert untrained.training
    assert torch.equal(untrained(INPUTS), before(INPUTS))


def test_a_loaded_model_trains(run):
    model = amc.load(run, model=Net()).train()
    before = model.conv.weight.clone()
    model(INPUTS).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.equal(model.conv.weight, before)


def test_format_version_1_opens():
    outputs = amc.load(VERSION_1, model=Net())(INPUTS)
    when_saved = [[0.519261, 0.328387], [0.528386, 0.36057]]
    torch.testing.assert_close(outputs, torch.tensor(when_saved), atol=1e-5, rtol=0)


def test_the_original_hash_is_that_of_format_version_1():
    model = nn.Conv2d(2, 2, 2, bias=False)
    model.weight.data = torch.arange(16.0).view(2, 2, 2, 2)
    content = b"weight torch.float32 [2, 2, 2, 2]\n" + struct.pack("<16f", *range(16))
    assert weights_hash(model) == hashlib.sha256(content).hexdigest()
    model.to(memory_format=torch.channels_last)
    assert weights_hash(model) == hashlib.sha256(content).hexdigest()


def test_the_folder_holds_the_record(run):
    texts = {file.name: file.read_text() for file in run.glob("*.json*")}
    assert json.loads(texts["settings.json"])["flops"] == 0.5
    assert json.loads(texts["results.json"])["widths"] == {"conv": [4, 6]}
    assert [json.loads(line)["error"] for line in texts["episodes.jsonl"].splitlines()] == [0.5] * 2
    assert json.loads(texts["manifest.json"])["attributes"]["conv.out_channels"] == [6, 4]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda b: b[:-9], "model.safetensors is truncated"),
        ("model.safetensors", lambda b: b[:-4] + b"\1\2\3\4", "model.safetensors was edited"),
        ("manifest.json", lambda b: b[:-40], "manifest.json is truncated"),
        ("manifest.json", lambda b: b.replace(b"[6, 4]", b"[6, 5]"), "manifest.json was edited"),
        ("manifest.json", lambda b: b.replace(b'"version": 1', b'"version": 99'), "99, newer"),
        ("manifest.json", lambda b: b"[]", "not the manifest of an AMC run"),
    ],
)
def test_damage_is_named(run, name, damage, cause):
    (run / name).write_bytes(damage((run / name).read_bytes()))
    with pytest.raises(amc.AmcError, match=cause):
        amc.load(run, model=Net())


def test_reformatting_the_manifest_is_no_damage(run):
    manifest = run / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=4, sort_keys=True))
    assert amc.load(run, model=Net()).conv.out_channels == 4


def test_an_interrupted_run_gives_its_latest_model(result, tmp_path):
    (tmp_path / "unfinished" / "best-9").mkdir(parents=True)
    result.save(tmp_path / "unfinished" / "best-10")
    assert torch.equal(amc.load(tmp_path, model=Net())(INPUTS), result.model(INPUTS))
    (tmp_path / "early" / "unfinished").mkdir(parents=True)
    with pytest.raises(amc.AmcError, match=r"is unfinished.*--resume \S*early"):
        amc.load(tmp_path / "early", model=Net())


def test_missing_parts_are_named(run):
    with pytest.raises(amc.AmcError, match="model"):
        amc.load(run)
    (run / "model.safetensors").unlink()
    with pytest.raises(amc.AmcError, match=r"model\.safetensors: No such file"):
        amc.load(run, model=Net())
    shutil.rmtree(run)
    with pytest.raises(amc.AmcError, match="no run folder"):
        amc.load(run, model=Net())


@pytest.mark.parametrize("other", [lambda: Net(8), lambda: Net(bias=True), lambda: nn.Linear(1, 1)])
def test_another_model_is_refused(run, other):
    with pytest.raises(amc.AmcError, match="of another model"):
        amc.load(run, model=other())


def test_a_model_that_would_not_load_again_is_not_saved(result, tmp_path):
    result.model.extra = nn.ReLU()
    with pytest.raises(amc.AmcError, match="extra would differ"):
        result.save(tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_a_run_is_never_overwritten(result, run):
    before = {file: file.stat().st_mtime_ns for file in run.iterdir()}
    for attempt in (result.save, check_writable):
        with pytest.raises(amc.AmcError, match="already exists"):
            attempt(run)
    assert before == {file: file.stat().st_mtime_ns for file in run.iterdir()}


def test_default_folders_are_numbered(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = Path("checkpoints", "Net-flops50")
    assert [result.save() for _ in range(3)] == [first, Path(f"{first}-2"), Path(f"{first}-3")]


def test_an_empty_working_directory_takes_a_run(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result.save(".")
    assert amc.load(".", model=Net()).conv.out_channels == 4
    assert len(list(tmp_path.iterdir())) == 6


@pytest.mark.parametrize("name", ["file", "file/run", "new/" + "x" * 300])
def test_a_bad_destination_is_refused_in_advance(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(amc.AmcError):
        check_writable(tmp_path / name)
    check_writable(tmp_path / "new" / "run")
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_what_forward_has_cached_is_left_out(result, tmp_path):
    result.original.grid = result.original.grid_size = None
    result.model.grid, result.model.grid_size = torch.ones(4, 4), (4, 4)
    loaded = amc.load(result.save(tmp_path / "run"), model=result.original)
    assert (loaded.grid, loaded.grid_size) == (None, None)
