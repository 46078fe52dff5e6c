"""The commands, called in this process, on a tiny model in a user's file."""

import html
import io
import json
import re
import shlex
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
from onnxruntime import InferenceSession
from rich.console import Console
from support import ROOT
from support.project import FLOPS, IMAGES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import amc
from amc.cli import bars, main
from amc.cli.parsing import UsageError, given, parse
from amc.cli.tables import print_summary
from amc.envs.adapters import resolve
from amc.envs.adapters.families.builtin import LeNet5
from amc.report.summary import Metrics, Summary


@pytest.fixture(scope="module")
def trained(project):
    folder, *_ = project
    line = (
        f"train --model {folder}/net.py:build --weights weights.pt {IMAGES} --data data.npz "
        "--test-data test.npz --episodes 2 --no-recover --out 'my [bold] run'"
    )
    with chdir(folder), redirect_stdout(io.StringIO()) as output:
        assert main(shlex.split(line)) == 0
    return folder / "my [bold] run", output.getvalue()


def row(output, name):
    return next(line.split() for line in output.splitlines() if line.split()[:1] == [name])


def test_train_prints_what_it_saved(project, trained):
    folder, inputs, labels = project
    run, output = trained
    model = amc.load(run, model=resolve(f"{folder}/net.py:build").build())
    accuracy = (model(inputs).argmax(1) == labels).float().mean()
    assert row(output, "original")[1] == "100.0%"
    assert row(output, "pruned")[1] == f"{accuracy:.1%}"
    assert json.loads((run / "results.json").read_text())["models"]["pruned"]["flops"] <= FLOPS / 2
    assert not any(str(folder) in file.read_text() for file in run.glob("*.json*"))


def test_the_next_command_runs_and_repeats_the_figures(cli, trained):
    _, output = trained
    words = shlex.split(output.splitlines()[-1])
    status, again, _ = cli(shlex.join(words[words.index("eval") :]))
    assert status == 0
    assert row(again, "original") == row(output, "original")
    assert row(again, "pruned") == row(output, "pruned")


def test_the_reports_command_repeats_the_run(cli, trained):
    run, _ = trained
    page = html.unescape((run / "report.html").read_text(encoding="utf-8"))
    command = re.search(r"amc (train --model [^<]*)", page)[1]
    assert cli(f"{command} --out again")[0] == 0
    assert Path("again/model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_the_command_to_ship_gives_the_same_model_in_onnx(cli, project, trained):
    (folder, inputs, _), (run, output) = project, trained
    words = shlex.split(output.splitlines()[-2])
    status, printed, _ = cli(f"{shlex.join(words[words.index('export') :])} --formats onnx")
    assert status == 0 and "model.onnx" in printed
    [found] = InferenceSession(str(run / "model.onnx")).run(None, {"input": inputs.numpy()})
    model = amc.load(run, model=resolve(f"{folder}/net.py:build").build())
    torch.testing.assert_close(torch.tensor(found), model(inputs), rtol=1e-4, atol=1e-4)


def test_several_budgets_get_a_folder_each_and_tensorboard_a_log(cli):
    train = f"train --model net.py:build --weights weights.pt {IMAGES} --data data.npz"
    status, output, _ = cli(
        f"{train} --flops 0.3 60% 20k --episodes 3 --no-recover --out all --tensorboard logs"
    )
    assert status == 0
    for label, limit in {"flops30": 0.3 * FLOPS, "flops60": 0.6 * FLOPS, "flops20k": 2e4}.items():
        found = json.loads(Path("all", label, "results.json").read_text())
        assert 0.8 * limit < found["models"]["pruned"]["flops"] <= limit
        assert row(output, label)[-1].endswith("×")
    logged = EventAccumulator("logs/build").Reload().Scalars("search/error")
    lines = Path("all/flops20k/episodes.jsonl").read_text().splitlines()
    assert [e.value for e in logged] == pytest.approx([json.loads(x)["error"] for x in lines])


def test_eval_scores_the_pruned_model_without_its_original(cli, trained):
    status, output, _ = cli("eval 'my [bold] run' --data test.npz --model net.py:build")
    assert status == 0
    assert "original is left out" in output and "divergence" not in output
    assert row(output, "pruned")[1] == row(trained[1], "pruned")[1]


def test_a_named_model_loads_in_a_new_process_without_its_weights(tmp_path):
    torch.manual_seed(0)
    weights = tmp_path / "weights.pt"
    torch.save(LeNet5(num_classes=3).state_dict(), weights)
    inputs = torch.randn(64, 1, 28, 28)
    result = amc.prune("lenet5", inputs, weights=weights, agent="uniform", recover=False)
    result.save(tmp_path / "run")
    weights.unlink()
    code = "import amc, torch; print(amc.load('run')(torch.ones(1, 1, 28, 28)).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    expected = result.model(torch.ones(1, 1, 28, 28))
    torch.testing.assert_close(torch.tensor(json.loads(printed)), expected)


def test_inspect_gives_a_floor_that_train_reaches(cli):
    status, output, _ = cli("inspect --model net.py:build --input-size 3 8 8 --runtime torch")
    assert status == 0
    assert row(output, "0")[1:5] == ["16", "2", "8", f"{1 - 256 * 4 / FLOPS:.1%}"]
    floor = float(output.split()[-1])
    assert floor == pytest.approx((3 * 2 * 9 * 36 + 2 * 2 * 9 * 16 + 32 * 4) / FLOPS, abs=1e-3)
    train = f"train --model net.py:build --weights weights.pt {IMAGES} --data data.npz"
    status, _, error = cli(f"{train} --flops {floor - 0.001}")
    assert status == 1 and error.count("\n") == 1
    assert cli(f"{train} --flops {floor} --agent uniform --no-recover")[0] in (0, 3)
    assert Path(f"checkpoints/build-flops{100 * floor:g}/manifest.json").exists()


@pytest.mark.parametrize("model", ["lenet5", "timm:test_resnet --input-size 32"])
def test_inspect_needs_no_weights(cli, model, monkeypatch):
    monkeypatch.delattr("amc.envs.adapters.named.NamedAdapter._download")
    status, output, _ = cli(f"inspect --model {model} --runtime torch")
    assert status == 0 and "Lowest reachable budget" in output


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("prune", 2, "train, finetune, compress"),
        ("train", 2, "--model is required"),
        ("train --model", 2, "--model needs a value"),
        ("train --model m --flop 0.5", 2, "did you mean --flops?"),
        ("train --model m --flops 50", 2, "fraction"),
        ("train --model m --episodes many", 2, "--episodes"),
        ("train --model m --agent dqn", 2, "not 'dqn'"),
        ("train --model m --time-limit 2d", 2, "20m"),
        ("train --model m --flops", 2, "flops needs a value"),
        ("train --model m --latency 8", 2, "such as 8ms"),
        ("train --model m --params 5MB", 2, "such as 150M"),
        ("train --model m --flops .3 .5 --params .3 .5", 2, "only one"),
        ("train --model m --flops .5 50%", 2, "twice"),
        ("train --model m --flops .5 --max-drop 3", 2, "one or the other"),
        ("train --model m --resolution small", 2, "or auto"),
        ("train --model m --reward mnasnet", 2, "--latency"),
        ("export 'my [bold] run'", 1, "--model"),
        ("export 'my [bold] run' --model net.py:build --int8", 1, "--data"),
        ("probes --model net.py:build --input-size 8 --out net.py", 1, "already exists"),
        ("train --model mobilenet2", 1, "did you mean mobilenetv2"),
        ("train --model unknown --out 'my [bold] run'", 1, "my [bold] run already exists"),
        ("train --model unknown --out net.py/run", 1, "cannot save"),
        (f"train --model net.py:build {IMAGES} --data nowhere", 1, "nowhere"),
        (f"train --model net.py:build {IMAGES} --data empty", 1, "empty"),
        ("inspect --model lenet", 1, "did you mean lenet5"),
        ("inspect --model net.py:build", 1, "--input-size"),
        (f"eval {'x' * 300}", 1, "too long"),
        ("eval ~nobody-at-all/run", 1, "no such home folder"),
        ("finetune", 2, "RUN is required"),
        ("finetune run --epoch 3", 2, "did you mean --epochs?"),
        ("compress", 1, "name a run"),
        ("eval nowhere --data data.npz", 1, "no run folder"),
        ("eval 'my [bold] run' --data data.npz", 1, "--model"),
        ("eval 'my [bold] run' --model net.py:build", 1, "--data"),
        ("eval 'my [bold] run' --model net.py:build --weights other.pt", 1, "other.pt does not"),
    ],
)
def test_bad_input_gets_one_line(cli, trained, line, status, cause):
    found, _, error = cli(line)
    assert found == status
    assert cause in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("20m", 1200), ("1.5h", 5400)]
)
def test_time_limits(text, seconds):
    assert parse(["train", "--model", "m", "--time-limit", text]).settings.time_limit == seconds


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    flags = [field.name.replace("_", "-") for field in fields(amc.Settings)]
    assert [f for f in flags if f"`--{f}`" not in manual and f"`--no-{f}`" not in manual] == []


@pytest.mark.parametrize(
    ("measured_on", "score", "says"),
    [
        ("synthetic", None, "no accuracy is claimed. Pruned with synthetic images: a few hundred"),
        ("held-out", 1.0, "1,000 samples held out"),
    ],
)
def test_the_summary_fits_80_columns_and_says_what_it_measured(measured_on, score, says):
    widest = Metrics(999_990_000, 999_990_000, 999_990_000, score, 1.0, divergence=1.23e-05)
    models = {"original": widest, "sensitivity": replace(widest, thop_flops=None)}
    console = Console(width=80, file=io.StringIO(), markup=False)
    print_summary(
        console, Summary(models, "top-1", measured_on, 1000, {}, {}, {measured_on: 1}, {})
    )
    output = console.file.getvalue()
    quality = "100.0% 1.23e-05 " if score else ""
    assert (
        " ".join(row(output, "original")) == f"original {quality}999.99 M 100.0% 999.99 M 999.99 M"
    )
    assert says in " ".join(output.split())
    assert ("top-1" in output) == (score is not None)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_time_left_and_the_best_so_far(terminal, monkeypatch):
    monkeypatch.setattr(bars, "LINE_EVERY", 0)
    console = Console(file=io.StringIO(), force_terminal=terminal, _environ={})
    with bars.Bars(console) as progress:
        for step in progress.track(range(3), "search"):
            progress.status(f"best [/b] {step}")
            progress.bars.refresh()
    output = console.file.getvalue()
    assert "left" in output and "best [/b] 1" in output and "2/3" in output
    assert ("\x1b" in output) == terminal


def test_an_option_without_a_default_lists_only_real_choices():
    with pytest.raises(UsageError, match="one of ddpg, sensitivity, threshold, not 'x'"):
        parse(["compress", "--model", "lenet5", "--agent", "x"])


@pytest.mark.parametrize(
    ("line", "typed"),
    [
        ("train --model m", {"model": "m"}),
        ("train --model m --seed 0 --recover", {"model": "m", "seed": 0, "recover": True}),
        ("finetune --resume r --time-limit=1m", {"resume": Path("r"), "time_limit": 60}),
        ("compress --model m --no-splice --std 2", {"model": "m", "splice": False, "std": (2,)}),
        ("probes --model m --out o --batch 1", {"model": "m", "out": Path("o"), "batch": 1}),
    ],
)
def test_only_typed_options_count_as_given(line, typed):
    assert given(parse(line.split())) == typed
