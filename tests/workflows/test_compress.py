"""`amc compress` from end to end, judged by the files that it writes."""

import copy
import re

import numpy as np
import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics
from torch import nn

import amc
from amc.compression import retraining

QUICK = {"epochs": 0.5, "agent": "sensitivity", "device": "cpu"}
INNER = ("1.0.weight", "2.0.weight")


def nonzero(model):
    return sum(int(x.count_nonzero()) for x in model.parameters() if x.dim() > 1)


def divergence(result):
    return result.summary.final.divergence


def reloaded(result, path, architecture):
    """The saved model, which must be the one that was scored."""
    model = amc.load(result.save(path), model=architecture)
    assert path.stat().st_size == result.size
    torch.testing.assert_close(model.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    return model


@pytest.fixture(scope="module")
def usual(tiny_net, tiny_images):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("amc.workflows.compress.EPISODES", 8)
        return amc.compress(tiny_net, tiny_images, size=0.2, epochs=1, device="cpu")


def test_the_file_uses_its_budget_and_holds_a_close_model(usual, tiny_net, tiny_images, tmp_path):
    model = reloaded(usual, tmp_path / "new" / "tiny.amcz", tiny_net)
    budget = 0.2 * 4 * sum(x.numel() for x in tiny_net.parameters())
    assert 0.93 * budget < usual.size <= budget
    with torch.no_grad():
        agreement = model(tiny_images).argmax(1) == tiny_net(tiny_images).argmax(1)
    assert agreement.float().mean() > 0.85


def test_a_file_is_never_overwritten(usual, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = usual.save(), usual.save()
    assert (first.name, second.name) == ("Sequential-size20.amcz", "Sequential-size20-2.amcz")
    first.write_text("mine")
    for taken in (first, tmp_path):
        with pytest.raises(amc.AmcError, match="never overwritten"):
            usual.save(taken)
    with pytest.raises(amc.AmcError, match="ends in"):
        usual.save(first.with_suffix(""))
    assert first.read_text() == "mine"
    assert sorted(first.parent.iterdir()) == sorted([first, second])


@pytest.mark.parametrize(
    ("quantize", "values"), [("ternary", (3, 3)), ("binary", (2, 2)), ("pattern", (2, 255))]
)
def test_each_quantizer_gives_its_values(tiny_net, tiny_images, tmp_path, quantize, values):
    result = amc.compress(tiny_net, tiny_images, quantize=quantize, **QUICK)
    model = reloaded(result, tmp_path / "tiny.amcz", tiny_net)
    for name, most in zip(INNER, values, strict=True):
        found = model.get_parameter(name).unique()
        assert most // 3 < len(found) <= most
        assert most > 3 or (found[0] == -found[-1]) == (most == 2)  # ternary scales part


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "none", "splice": False},
        {"agent": "threshold", "epochs": 0},
        {"quantize": "ternary"},
    ],
)
def test_a_budget_of_weights_is_met(tiny_net, tiny_images, options):
    result = amc.compress(tiny_net, tiny_images, params="1.2k", **QUICK | options)
    assert 1100 < nonzero(result.model) <= 1200


def test_retraining_wins_back_what_pruning_lost(tiny_net, tiny_images):
    before, after = (
        amc.compress(tiny_net, tiny_images, params=0.1, **QUICK | {"epochs": n}) for n in (0, 4)
    )
    assert divergence(after) < 0.7 * divergence(before)


def test_a_long_surgery_reaches_its_count_and_drops_dead_biases(monkeypatch):
    monkeypatch.setattr(retraining, "LONG_STEPS", 1)
    monkeypatch.setattr(retraining, "LONG_SAMPLES", 1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 200), nn.ReLU(), nn.Linear(200, 3))
        inputs = torch.randn(128, 8)
    pruned = amc.compress(model, inputs, params=0.05, quantize="none", **QUICK).model
    assert nonzero(pruned) <= 110
    assert torch.equal(pruned[0].bias != 0, pruned[0].weight.any(1))


def test_below_a_bit_a_weight_surgery_comes_first_and_the_codebooks_fill_the_file(tiny_images):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 128), nn.ReLU(), nn.Linear(128, 10))
    before, after = (
        amc.compress(model, tiny_images, size="2.5KB", **QUICK | {"epochs": n}) for n in (0, 4)
    )
    assert after.summary.counts["surgery_steps"] > after.summary.counts["quantized_steps"] > 0
    assert 2250 < after.size <= 2500
    assert divergence(after) < divergence(before)


def test_the_default_size_leaves_room_where_most_parameters_cannot_be_pruned():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(200, 32), nn.Flatten(), nn.Linear(128, 10))
        tokens = torch.randint(200, (64, 4))
    result = amc.compress(model, tokens, **QUICK)
    assert result.size < 0.3 * result.original_bytes
    assert result.model[2].weight.count_nonzero() > 400


@pytest.mark.parametrize("quantize", ["codebook", "none", "binary"])
def test_the_floor_that_is_named_can_be_reached(tiny_net, tiny_images, quantize):
    with pytest.raises(amc.AmcError, match="500 bytes are out of reach") as refusal:
        amc.compress(tiny_net, tiny_images, size="0.5KB", quantize=quantize, **QUICK)
    floor = int(re.search(r"at least ([\d,]+),", str(refusal.value))[1].replace(",", ""))
    result = amc.compress(tiny_net, tiny_images, size=f"{floor}B", quantize=quantize, **QUICK)
    assert 0.7 * floor < result.size <= floor


def test_a_seed_repeats_and_nothing_of_the_callers_changes(tiny_net, tiny_images):
    before, state = copy.deepcopy(tiny_net.state_dict()), torch.get_rng_state()
    first, second = (amc.compress(tiny_net, tiny_images, quantize="ternary", **QUICK) for _ in "ab")
    assert first.content == second.content
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(tiny_net.state_dict(), before, rtol=0, atol=0)


def test_a_run_is_compressed_against_its_unpruned_size(tiny_net, tiny_images, tmp_path):
    pruned = amc.prune(tiny_net, tiny_images, agent="uniform", recover=False, device="cpu")
    run = pruned.save(tmp_path / "run")
    result = amc.compress(str(run), tiny_images, model=tiny_net, size=0.15, **QUICK)
    model = reloaded(result, tmp_path / "tiny.amcz", tiny_net)
    with pytest.raises(amc.AmcError, match="not the folder of a finished run"):
        amc.compress(tmp_path / "tiny.amcz", tiny_images, model=tiny_net)
    assert result.original_bytes == 4 * sum(x.numel() for x in tiny_net.parameters())
    assert [x.shape for x in model.parameters()] == [x.shape for x in pruned.model.parameters()]


def test_an_adapter_without_data_keeps_what_it_leaves_alone(tiny_images, monkeypatch):
    monkeypatch.setattr("amc.pruning.synthetic.STEPS", 1)
    monkeypatch.setattr("amc.workflows.effort.default_effort", lambda original: 0.3)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16))
        body = conv_bn(3, 16, 3), depthwise, nn.ConvTranspose2d(16, 16, 2, 2)
        net = fit_statistics(classifier(*body, features=16), tiny_images)

    class Maps(amc.Adapter):
        input_size, mean, std = (3, 8, 8), (0.5,) * 3, (0.25,) * 3
        leave_alone = ("0",)

        def build(self):
            return net

        def forward(self, model, batch):
            maps = model[:3](batch)
            return {"maps": maps, "scores": model[3:](maps)}

    result = amc.compress(Maps(), params=0.5, quantize="none", **QUICK)
    assert result.summary.measured_on == "synthetic"
    assert result.model[0][0].weight.all()
    assert nonzero(result.model) <= nonzero(net) / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 10}, "size is a fraction"),
        ({"size": "5 parsecs"}, "size is a fraction"),
        ({"size": float("nan")}, "size is a fraction"),
        ({"size": 0.1, "params": 0.1}, "not both"),
        ({"params": 0.1, "quantize": "binary"}, "never 0"),
        ({"params": 0.001}, "3 weights are out of reach"),
        ({"quantize": "int4"}, "unknown quantizer"),
        ({"epochs": -1}, "epochs must be"),
        ({"model": "resnet18"}, "goes with a run"),
    ],
)
def test_bad_options_are_refused(tiny_net, tiny_images, options, message):
    with pytest.raises(amc.AmcError, match=message):
        amc.compress(tiny_net, tiny_images, **options)


@pytest.mark.parametrize(
    ("size", "limit"), [("500KB", 500_000), ("1.5 MiB", 1_572_864), ("10%", 400), (2000, 2000)]
)
def test_sizes_as_people_write_them(size, limit):
    assert amc.CompressSettings(size=size).limit.of(4000) == limit


def test_the_command_saves_a_file_and_says_that_it_is_no_faster(tmp_path, capsys):
    from safetensors.torch import save_file

    from amc.cli import main
    from amc.envs.adapters.families.builtin import LeNet5

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(LeNet5().state_dict(), weights := tmp_path / "lenet.safetensors")
    pixels = np.random.default_rng(0).integers(256, size=(64, 28, 28), dtype=np.uint8)
    np.savez(data := tmp_path / "digits.npz", x=pixels)
    words = f"compress --model lenet5 --weights {weights} --data {data} --size 100KB --epochs 0"
    words += f" --agent threshold --device cpu --out {(out := tmp_path / 'lenet.amcz')}"
    assert main(words.split()) == 0
    assert "shrinks the file, not the run time" in capsys.readouterr().out
    assert 85_000 < out.stat().st_size <= 100_000
    assert isinstance(amc.load(out), LeNet5)
    assert main(words.split()) == 1
    assert "never overwritten" in capsys.readouterr().err


def test_a_models_name_is_not_taken_for_a_run_folder_of_that_name(tmp_path, monkeypatch):
    (tmp_path / "lenet5").mkdir()
    (tmp_path / "lenet5/manifest.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(amc.AmcError, match="no weights to download"):
        amc.compress("lenet5")
    with pytest.raises(amc.AmcError, match="not the manifest"):
        amc.compress(tmp_path / "lenet5")


@pytest.mark.parametrize(
    ("options", "searches"),
    [
        ({"size": 0.2}, True),
        ({"params": 0.3}, False),
        ({"params": 0.3, "epochs": 0}, True),
        ({"params": 0.3, "agent": "ddpg"}, True),
    ],
)
def test_by_default_the_agent_searches_unless_surgery_follows(
    tiny_net, tiny_images, monkeypatch, options, searches
):
    monkeypatch.setattr("amc.workflows.compress.EPISODES", 2)
    result = amc.compress(tiny_net, tiny_images, **{"epochs": 0.1, "device": "cpu"} | options)
    assert ("search" in result.summary.seconds) == searches
    assert result.settings.agent == ("ddpg" if searches else "sensitivity")


@pytest.mark.parametrize("size", [0.02, 0.025, 0.03])
def test_no_layer_is_emptied_so_that_another_can_stay_dense(size):
    torch.manual_seed(0)
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 8)
    options = QUICK | {"epochs": 0, "size": size}
    result = amc.compress(nn.Sequential(*layers), torch.randn(128, 64), **options)
    assert min(kept for kept, _ in result.summary.widths.values()) > 100


def test_the_model_stays_that_of_the_file_if_its_forward_writes_to_its_weights(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.hidden = nn.Embedding(40, 32, max_norm=1.0), nn.Linear(32, 32)
            self.out = nn.Linear(32, 40)
            self.out.weight = self.embed.weight

        def forward(self, x):
            return self.out(self.hidden(self.embed(x).mean(1)).relu())

    torch.manual_seed(0)
    model, tokens = Tied(), torch.randint(40, (128, 4))
    reloaded(
        amc.compress(model, tokens, **QUICK | {"epochs": 0, "size": 0.4}),
        tmp_path / "t.amcz",
        model,
    )
