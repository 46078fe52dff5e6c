"""What release 0.4.0 wrote still opens, and the names that its docs show still work.

That release made every file in fixtures/0.4.0: see write.py there. Only public names are used here.
"""

import json
import re
import runpy
import shlex
import shutil
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from stable_baselines3 import SAC
from support import FIXTURES
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import amc
from amc.cli import main

OLD = FIXTURES / "0.4.0"
EXPECTED = json.loads((OLD / "expected.json").read_bytes())
Net, Shallow = map(runpy.run_path(str(OLD / "net.py")).get, ("Net", "Shallow"))
with np.load(OLD / "data.npz") as arrays:
    PIXELS, LABELS = arrays["x"], arrays["y"]
INPUTS = (torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25

NET = {"model": "net.py:Net", "weights": "net.safetensors", "data": "data.npz"}
SHALLOW = NET | {"model": "net.py:Shallow", "weights": "shallow.safetensors"}
OWN = "--model net.py:Net --weights net.safetensors --data data.npz"
QUICK = {"agent": "sensitivity", "recover": False}
RUNS, PACKED = ["run", "resolution", "finetuned"], ["run.amcz", "net.amcz"]
COMMANDS = """
inspect model weights data threads batch runtime device timings input-size mean std

train model weights data test-data out resume input-size mean std flops agent episodes no-recover
time-limit error ranking cold-start seed device params latency max-drop resolution reward runtime
threads batch timings tensorboard workers

finetune model weights data test-data out resume epochs time-limit batch-size seed device

eval model weights data device

export model weights formats int8 data out

compress model weights data test-data out input-size mean std size params quantize agent no-splice
epochs seed device

probes model weights data threads batch out input-size mean std
"""


@pytest.fixture(autouse=True)
def old_files(tmp_path, monkeypatch):
    """Work in a copy, which is also another place than the one that the runs remember."""
    monkeypatch.chdir(shutil.copytree(OLD, tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def backward_passes(monkeypatch):
    """A list that grows with each one."""
    calls = []

    def counting(function):
        return lambda *args, **kwargs: calls.append(None) or function(*args, **kwargs)

    for name in ("backward", "grad"):
        monkeypatch.setattr(torch.autograd, name, counting(getattr(torch.autograd, name)))
    return calls


def trained():
    model = Net().eval()
    model.load_state_dict(load_file("net.safetensors"))
    return model


def flops(model, size=8):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, size, size))
    return counter.get_total_flops() // 2


def accuracy(model):
    return (model(INPUTS).argmax(1).numpy() == LABELS).mean()


def assert_gives(model, outputs, tolerance=1e-4):
    torch.testing.assert_close(model(INPUTS[:4]), torch.tensor(outputs), rtol=0, atol=tolerance)


def assert_ends_as_it_did(name, result, architecture, tolerance=0.1):
    """The channels are those that 0.4.0 ended with. The outputs are only close to its own, since
    the weights are refitted anew, and the refit may improve from one release to the next."""
    run, old = Path("unfinished", name), EXPECTED[f"unfinished/{name}"][result.label]
    saved = amc.load(run / result.label if name == "budgets" else run, architecture())
    assert result.kept == old["kept"] and result.summary.budget == old["budget"]
    assert len(result.episodes) == old["episodes"]
    assert_gives(saved, old["outputs"], tolerance)
    if "flops" in old["budget"]:
        assert flops(saved, (result.resolution or [8])[0]) <= old["budget"]["flops"]
    assert not (run / "unfinished").exists()


def phases(result):
    """The phases that were run, which leaves out those that were looked up."""
    return set(result.summary.seconds)


@pytest.mark.parametrize("name", RUNS + PACKED)
def test_a_model_loads_and_gives_the_same_outputs(name):
    assert_gives(amc.load(name, model=Net()), EXPECTED[name])


@pytest.mark.parametrize("name", RUNS + PACKED)
def test_eval_measures_a_model_beside_its_original(name, capsys):
    assert main(shlex.split(f"eval {name} {OWN}")) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    start = next(i for i, row in enumerate(rows) if row[:1] == ["original"])
    original, model = (float(row[1].removesuffix("%")) / 100 for row in rows[start : start + 2])
    assert original == pytest.approx(accuracy(trained()), abs=0.011)
    resizing = 0.1 if name == "resolution" else 0
    assert model == pytest.approx(accuracy(amc.load(name, Net())), abs=0.011 + resizing)


@pytest.mark.parametrize(("name", "size"), [("resolution", 6), ("run.amcz", 8)])
def test_a_model_is_exported_with_its_preprocessing(name, size):
    [file] = amc.export(name, model=Net(), formats=["onnx"], out="exported")
    session, inputs = InferenceSession(str(file.path)), INPUTS[:4, :, :size, :size].contiguous()
    [found] = session.run(None, {"input": inputs.numpy()})
    wanted = amc.load(name, Net())(inputs)
    torch.testing.assert_close(torch.tensor(found), wanted, rtol=0, atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["amc.preprocessing"])["input_size"] == [3, size, size]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_fine_tuned_with_the_same_samples_held_out(name):
    result = amc.finetune(name, **NET, epochs=0.5, out="longer")
    manifest, results = (
        json.loads(Path(name, f"{file}.json").read_bytes()) for file in ("manifest", "results")
    )
    assert result.kept == manifest["kept"]
    assert result.resolution == ([6, 6] if name == "resolution" else None)
    before = list(results["models"].values())[-1]["divergence"]
    assert result.summary.models["pruned"].divergence == pytest.approx(before, rel=0.01)
    assert flops(amc.load("longer", Net())) == flops(amc.load(name, Net()))


def test_a_run_is_compressed():
    options = "--quantize none --params 0.6 --agent threshold --epochs 0 --out small.amcz"
    assert main(shlex.split(f"compress run {OWN} {options}")) == 0
    small, run = amc.load("small.amcz", Net()), amc.load("run", Net())
    assert flops(small) == flops(run)
    left, before = (sum(x.count_nonzero() for x in each.parameters()) for each in (small, run))
    assert left < 0.8 * before


def test_a_run_is_pruned_again():
    model = amc.load("finetuned", Net())
    amc.prune(model, INPUTS, flops=0.7, out="again", **QUICK)
    assert flops(amc.load("again", model)) <= 0.7 * flops(model)


def test_probes_give_the_latency():
    result = amc.prune(trained(), INPUTS, latency=0.7, timings="probes", **QUICK)
    assert result.summary.budget == {"latency": pytest.approx(7e6, rel=0.05)}  # of 10 ms
    assert flops(result.model) < 0.8 * flops(trained())


@pytest.mark.parametrize(("name", "given"), [("search", NET), ("cold-start", SHALLOW)])
def test_a_search_goes_on_with_the_scores_that_it_had(name, given):
    [file] = Path(f"unfinished/{name}/unfinished").glob("scores_*")
    with safe_open(file, "pt") as stored:
        scores = json.loads(stored.metadata()["value"])
    for score, _ in scores.values():
        score[0] += 1e-5  # by which to tell it from one that is measured again
    save_file({}, file, {"value": json.dumps(scores)})

    result = amc.prune(**given, resume=f"unfinished/{name}")
    assert {score[0] for score, _ in scores.values()} <= {each.error for each in result.episodes}
    assert len(result.episodes) == 8 and not phases(result) & {"calibrate", "rank", "probe"}
    architecture = type(result.original)()
    saved = amc.load(f"unfinished/{name}", architecture)
    assert flops(saved) <= flops(architecture.eval()) / 2


def test_the_model_that_ctrl_c_left_opens():
    [old] = EXPECTED["unfinished/recovery"].values()
    best = amc.load("unfinished/recovery", Net())
    assert best.stem[0].out_channels == len(old["kept"]["stem.0"])
    assert flops(best) <= old["budget"]["flops"] and accuracy(best) > 0.7


@pytest.mark.parametrize(
    ("name", "given", "architecture"), [("recovery", NET, Net), ("time-limit", SHALLOW, Shallow)]
)
def test_a_recovery_goes_on_from_its_last_step(name, given, architecture, backward_passes):
    result = amc.prune(**given, resume=f"unfinished/{name}")
    assert_ends_as_it_did(name, result, architecture, tolerance=0.3)
    figures = result.summary.models
    assert figures["recovered"].divergence < 0.8 * figures["pruned"].divergence
    assert not phases(result) & {"calibrate", "rank", "probe", "search", "select"}
    assert 0 < len(backward_passes) < result.summary.counts["recovery_steps"] / 2


@pytest.mark.parametrize(
    ("name", "given", "architecture"),
    [
        ("finetune", NET | {"path": "run"}, Net),
        ("finetune-shallow", SHALLOW | {"path": "shallow"}, Shallow),
    ],
)
def test_fine_tuning_goes_on_from_its_last_step(name, given, architecture, backward_passes):
    result = amc.finetune(**given, resume=f"unfinished/{name}")
    assert_ends_as_it_did(name, result, architecture, tolerance=0.03)
    [old] = EXPECTED[f"unfinished/{name}"].values()
    assert result.summary.counts["steps"] == old["steps"]
    assert 0 < len(backward_passes) < old["steps"] / 4


def test_a_run_with_two_budgets_keeps_its_search():
    smaller, larger = amc.prune(**NET, resume="unfinished/budgets")
    assert_ends_as_it_did("budgets", larger, Net)
    saved = amc.load(f"unfinished/budgets/{smaller.label}", Net())
    assert flops(saved, 6) <= 0.3 * flops(trained())
    assert not phases(larger) & {"calibrate", "rank", "search"}


def test_a_run_with_a_latency_budget_keeps_its_timings():
    shutil.rmtree("probes")
    result = amc.prune(**NET, resume="unfinished/latency")
    assert_ends_as_it_did("latency", result, Net)
    assert not phases(result) & {"calibrate", "rank", "probe"}


def test_a_run_under_max_drop_ends_within_it():
    result = amc.prune(**NET, resume="unfinished/max-drop")
    saved = amc.load("unfinished/max-drop", Net())
    assert flops(saved) < flops(trained()) and accuracy(saved) >= accuracy(trained()) - 0.2
    assert not phases(result) & {"calibrate", "rank"}


def test_a_run_under_max_drop_takes_up_the_budget_that_it_was_trying(caplog):
    [old] = EXPECTED["unfinished/max-drop"].values()
    amc.prune(**NET, resume="unfinished/max-drop")
    assert f"At {old['budget']['flops'] / flops(trained()):.1%} of the flops" in caplog.text


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("one-hot", "one-hot.npz"),
        ("labels-key", "labels-key.npz"),
        ("folder", "images"),
        ("dataset", TensorDataset(INPUTS, F.one_hot(torch.tensor(LABELS)).float())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_knows_its_data_again(name, data):
    """0.4.0 ignored an array named `labels`, and kept one-hot rows as they are."""
    for i, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{label}/{i}.bmp")
    result = amc.prune(**SHALLOW | {"data": data}, resume=f"unfinished/{name}")
    assert_ends_as_it_did(name, result, Shallow)
    assert not phases(result) & {"calibrate", "rank", "probe"}


@pytest.mark.parametrize(("name", "data"), [("one-hot", "data.npz"), ("dataset", INPUTS.flip(3))])
def test_other_data_is_still_refused(name, data):
    with pytest.raises(amc.AmcError, match="other data"):
        amc.prune(**SHALLOW | {"data": data}, resume=f"unfinished/{name}")


@pytest.mark.parametrize(("option", "workers"), [("", 2), ("--workers 1", 1)])
def test_a_run_that_had_workers_goes_on_from_the_command_line(option, workers):
    given = " ".join(f"--{name} {value}" for name, value in SHALLOW.items())
    assert main(shlex.split(f"train --resume unfinished/workers {given} {option}")) == 0
    run, [old] = Path("unfinished/workers"), EXPECTED["unfinished/workers"].values()
    assert_gives(amc.load(run, Shallow()), old["outputs"], tolerance=0.1)
    assert json.loads((run / "settings.json").read_bytes())["workers"] == workers
    seconds = json.loads((run / "results.json").read_bytes())["seconds"]
    assert not {"calibrate", "rank"} & set(seconds)


def test_the_public_names_remain():
    names = "Adapter AmcError CompressSettings Compressed Result Settings Tuning"
    for name in f"{names} compress export finetune load prune".split():
        assert getattr(amc, name).__name__ == name
    assert issubclass(amc.AmcError, ValueError)
    assert import_module("amc.train") and import_module("amc.__main__")


@pytest.mark.parametrize("line", COMMANDS.strip().split("\n\n"), ids=lambda line: line.split()[0])
def test_each_command_keeps_its_options(line, capsys):
    command, *options = line.split()
    with suppress(SystemExit):
        main([command, "--help"])
    assert set(options) <= set(re.findall(r"--([\w-]+)", capsys.readouterr().out))


def test_the_functions_for_packed_files():
    from amc.compression.packed import pack, packed_bytes, read_packed

    model = read_packed("run.amcz").restore(Net())
    assert_gives(model.eval(), EXPECTED["run.amcz"])
    content = pack(trained(), model, {"model": "Net"}, None, resolution=None, original_sha256=None)
    Path("mine.amcz").write_bytes(content)
    assert_gives(amc.load("mine.amcz", Net()), EXPECTED["run.amcz"])
    assert 0 < sum(map(packed_bytes, model.state_dict().values())) < len(content)


def test_the_env_builds_a_model_and_serves_an_agent_of_ones_own():
    from amc.envs.warm_start import AroundSensitivity

    env = gymnasium.make("amc:amc/ChannelPruning-v0", model=trained(), data=INPUTS, flops=0.5)
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    done = False
    while not done:
        observation, _, done, _, info = env.step(env.action_space.sample())
    assert observation.shape == (11,)
    assert {"error", "flops", "params", "widths", "accuracy"} <= set(info)
    pruned = env.unwrapped.problem.build(info["widths"])
    assert flops(pruned) == info["flops"] <= flops(trained()) / 2

    agent = SAC("MlpPolicy", AroundSensitivity(env), gamma=1.0, buffer_size=100, seed=0).learn(10)
    assert agent.num_timesteps == 10 and agent.action_space.low.tolist() == [-1]
