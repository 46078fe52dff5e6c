"""Whole runs of `amc.prune` on tiny networks."""

import copy
import itertools
import pickle
import random
import re
import time

import numpy as np
import pytest
import torch
from support.networks import NETWORKS, conv_bn
from support.oracle import fit_statistics
from support.runs import flops_of, prune, same_weights
from support.topologies import PRUNED_THROUGH, Net, conv
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import amc
from amc.cost.latency import time_together
from amc.data import Samples
from amc.data.splits import split
from amc.graph import trace
from amc.model.traced import TracedModel
from amc.search.scoring import RotatingScore
from amc.training import recipes
from amc.workflows import latency as speed
from amc.workflows.effort import make_plan

pytestmark = pytest.mark.usefixtures("short_plans")


@pytest.fixture
def images(tiny_images):
    return tiny_images[:64]


def assert_within_budget(result, model, *inputs):
    found = flops_of(result.model, *inputs)
    assert found == result.summary.models["pruned"].flops
    assert found <= result.settings.flops * flops_of(model, *inputs)


@pytest.fixture(scope="module")
def default_run(tiny_net, tiny_images):
    return amc.prune(tiny_net, tiny_images[:128], test_data=tiny_images[128:], episodes=8)


def test_a_default_run_meets_its_budget(default_run, tiny_net, images):
    assert_within_budget(default_run, tiny_net, images)
    assert default_run.summary.models["pruned"].flops > 0.45 * flops_of(tiny_net, images)
    assert len(default_run.episodes) == 8
    assert all(e.flops <= 0.5 * flops_of(tiny_net, images) for e in default_run.episodes)


def test_recovery_helps_and_the_summary_is_of_the_model_returned(
    default_run, tiny_net, tiny_images
):
    figures, test = default_run.summary.models, tiny_images[128:]
    assert list(figures) == [
        "original",
        "resolution",
        "uniform",
        "sensitivity",
        "pruned",
        "recovered",
    ]
    assert figures["recovered"].divergence < 0.9 * figures["pruned"].divergence
    found, wanted = (model(test).detach().log_softmax(1) for model in (default_run.model, tiny_net))
    expected = F.kl_div(found, wanted, reduction="batchmean", log_target=True)
    assert figures["recovered"].divergence == pytest.approx(float(expected), rel=0.01)
    assert (default_run.summary.measured_on, default_run.summary.samples) == ("test", 128)


def test_kept_names_the_originals_channels(tiny_net, images):
    result = prune(tiny_net, images, recover=False)
    kept = result.kept["0.0"]
    assert len(kept) < 16 and result.summary.widths["0.0"] == (len(kept), 16)
    assert torch.equal(result.model[0][0].weight, tiny_net[0][0].weight[kept])
    assert "recovered" not in result.summary.models and not result.episodes


@pytest.mark.parametrize("logits", [True, False])
def test_only_a_classifier_that_lost_nothing_skips_its_recovery(logits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 3), nn.Unflatten(1, (1, 3)))
    x = torch.randn(64, 4)
    result = amc.prune(model[:2] if logits else model, (x, model[:2](x).argmax(1)), agent="uniform")
    assert ("recovery_steps" in result.summary.counts) != logits
    assert result.summary.models["recovered"].divergence < 1e-3


def test_a_recovery_that_harms_is_undone(tiny_net, images, monkeypatch):
    monkeypatch.setattr(
        recipes, "LIGHT", recipes.Recipe(learning_rate=30, tolerated_rise=float("inf"))
    )
    assert same_weights(*(prune(tiny_net, images, recover=r).model for r in (True, False)))


def test_the_seed_decides_the_model_and_the_test_data_does_not(tiny_net, tiny_images, images):
    def run(**options):
        torch.rand(1), np.random.rand(), random.random()
        return prune(tiny_net, images, agent="ddpg", episodes=4, **options).model

    first = run(seed=1)
    assert same_weights(first, run(seed=1, test_data=tiny_images[64:80]))
    assert not same_weights(first, run(seed=2))


def test_the_callers_model_data_and_generators_are_untouched(tiny_net, images):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model, data, before = copy.deepcopy(tiny_net).train(), images.clone(), generators()
    model[0].requires_grad_(False)
    result = prune(model, data, agent="ddpg", episodes=2)
    assert generators() == before and torch.is_grad_enabled()
    assert same_weights(model, tiny_net) and torch.equal(data, images)
    assert all(module.training for module in model.modules())
    for theirs, ours in zip(model.parameters(), result.model.parameters(), strict=True):
        assert theirs.grad is ours.grad is None and theirs.requires_grad == ours.requires_grad
        assert ours.is_contiguous() and ours.data_ptr() != theirs.data_ptr()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference(mode, tiny_net, images):
    with mode():
        result = prune(tiny_net, images, agent="ddpg", episodes=2)
        assert not torch.is_grad_enabled()
    assert same_weights(result.model, prune(tiny_net, images, agent="ddpg", episodes=2).model)


def test_a_model_and_data_in_bfloat16_give_a_model_in_float32(tiny_net, images):
    result = prune(copy.deepcopy(tiny_net).bfloat16(), images.bfloat16(), recover=False)
    assert result.model(images).dtype == torch.float32


@pytest.mark.parametrize("size", [64, 65, 71, 100, 1000, 20_000])
def test_splits_never_overlap(size, tiny_net, images):
    graph = trace(tiny_net, lambda model, x: model(x), images[:2])
    original = TracedModel(tiny_net, graph, torch.device("cpu"), images[:2])
    for boost in (1e-4, 0.25, 1, 8):
        plan = make_plan(original, range(size), amc.Settings(max_drop=1), boost)
        splits = split(Samples.of(torch.arange(size)), plan, seed=0)
        parts = {
            name: set(part.batch().tolist())
            for name, part in vars(splits).items()
            if isinstance(part, Samples)
        }
        training = parts.pop("training")
        assert {name: len(part) for name, part in parts.items()} == {
            name: getattr(plan, name) for name in parts
        }
        assert all(
            a and b and a.isdisjoint(b) for a, b in itertools.combinations(parts.values(), 2)
        )
        assert training and training.isdisjoint(parts["check"] | parts["selection"])


@pytest.mark.parametrize(
    "options",
    [
        {"agent": "uniform"},
        {"agent": "random", "error": "divergence"},
        {"agent": "ppo", "error": "top5"},
        {"agent": "td3", "error": "metric"},
        {"agent": "ddpg", "error": "top1", "ranking": "magnitude", "cold_start": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_other_agents_errors_and_the_papers_recipe(options, tiny_net, images):
    labelled = TensorDataset(images, tiny_net(images).argmax(1))
    result = prune(tiny_net, labelled, episodes=5, recover=False, **options)
    figures = result.summary.models
    assert_within_budget(result, tiny_net, images)
    assert figures["original"].score == 1 and figures["pruned"].score == figures["pruned"].agreement
    assert len(result.episodes) == (0 if options["agent"] == "uniform" else 5)


def test_without_data_images_are_made_from_batch_norm(tiny_net, tiny_images):
    result = prune(tiny_net, None, input_size=(3, 8, 8), recover=False)
    assert result.summary.measured_on == "synthetic"
    assert all(figures.score is None for figures in result.summary.models.values())
    assert (result.model(tiny_images).argmax(1) == tiny_net(tiny_images).argmax(1)).sum() > 128


def test_without_data_or_batch_norm_the_user_is_told():
    with pytest.raises(amc.AmcError, match=r"no 2-D batch norm.*--data"):
        prune(nn.Sequential(conv(3, 8), conv(8, 2)), None, input_size=(3, 8, 8))


def test_an_original_near_chance_stops_the_run(tiny_net, images):
    mislabelled = TensorDataset(images, (tiny_net(images).argmax(1) + 1) % 10)
    with pytest.raises(amc.AmcError, match=r"guessing among 10 classes.*preprocessing"):
        prune(tiny_net, mislabelled)


def test_too_few_samples_are_refused(tiny_net, images):
    with pytest.raises(amc.AmcError, match=r"at least 64 samples.*63"):
        prune(tiny_net, images[:63])


def test_a_budget_out_of_reach_gives_a_floor_that_is_reachable(tiny_net, images):
    with pytest.raises(amc.AmcError, match="out of reach") as refusal:
        prune(tiny_net, images, flops=0.001)
    floor = float(str(refusal.value).split()[-1])
    assert_within_budget(
        prune(tiny_net, images, flops=floor, agent="ddpg", episodes=2), tiny_net, images
    )
    with pytest.raises(amc.AmcError, match="out of reach"):
        prune(tiny_net, images, flops=floor - 0.001)


def test_recovery_of_a_narrow_strided_shortcut(images):
    """On a CPU, the backward of such a layer in channels-last format corrupts the heap."""
    model = nn.Sequential(conv_bn(3, 8, 3), conv_bn(8, 32, 1, 2), conv(32, 2))
    assert 1 < prune(model, images).model[1][0].in_channels < 8


TOPOLOGIES = {name: NETWORKS[name] for name in ("octave_net", "mobilenet_v1")} | {
    name: PRUNED_THROUGH[name]
    for name in ("squeeze_excite", "channel_shuffle", "flatten_into_linear", "u_net")
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_topologies(name, images):
    inputs = images if name in NETWORKS else images[..., :4, :4]
    model = fit_statistics(TOPOLOGIES[name](), inputs)
    result = prune(model, inputs)
    assert_within_budget(result, model, inputs)
    assert (result.model(inputs) - model(inputs)).square().mean() < 0.5 * model(inputs).var()
    result.model.train()(inputs).sum().backward()


@pytest.mark.parametrize("tokens", [8, 16], ids=["after", "before"])
def test_as_many_tokens_as_channels_before_or_after_pruning(tokens):
    model = Net(lambda m, x: m.z(m.a(x).relu().mean(1)), a=nn.Linear(3, 16), z=nn.Linear(16, 4))
    assert prune(model, torch.randn(64, tokens, 3)).model.a.out_features == 8


def test_a_model_that_changes_its_input_in_place(tiny_net, images):
    plain, in_place = (
        prune(Net(lambda m, x, f=f: m.net(f(x, 2)), net=tiny_net), images).model
        for f in (torch.div, torch.Tensor.div_)
    )
    assert same_weights(plain, in_place)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_a_hook_computes(wrap, images, tmp_path):
    def build():
        return nn.Sequential(wrap(conv(3, 8)), conv_bn(8, 16, 3), conv_bn(16, 16, 3), conv(16, 2))

    model = build()
    model(images)  # leaves a weight with a gradient function, which deepcopy refuses
    result = prune(model, images)
    assert_within_budget(result, model, images)
    loaded = amc.load(result.save(tmp_path / "run"), model=build())
    assert torch.equal(loaded(images), result.model(images))


def test_a_head_that_decodes_in_place_and_so_has_no_gradient(images):
    def decode(m, x):
        y = m.z(m.a(x)).sigmoid()
        y[:, :2] = 2 * y[:, :2] - 0.5
        return y

    model = Net(decode, a=conv_bn(3, 16), z=conv(16, 4))
    assert_within_budget(prune(model, images), model, images)


def test_finite_outputs_with_gradients_that_are_not(images):
    def geometric_mean(m, x):
        x = m.a(x)
        return m.z((m.b(x).relu() * x).sqrt())

    model = Net(geometric_mean, a=conv_bn(3, 16), b=conv(16, 16), z=conv(16, 2))
    assert prune(model, images).model(images).isfinite().all()


def test_a_forward_without_gradients_cannot_be_recovered(tiny_net, images):
    model = Net(torch.no_grad()(lambda m, x: m.net(x)), net=tiny_net)
    with pytest.raises(amc.AmcError, match="--no-recover"):
        prune(model, images)
    assert_within_budget(prune(model, images, recover=False), model, images)


def test_a_model_that_recomputes_its_blocks_in_the_backward(tiny_net, images):
    def recomputing(m, x):
        return m.net[2:](checkpoint(m.net[:2], x, use_reentrant=False))

    plain, found = (
        prune(Net(f, net=tiny_net), images).model for f in (lambda m, x: m.net(x), recomputing)
    )
    torch.testing.assert_close(found(images), plain(images), rtol=0, atol=0.05)


def test_a_model_that_fails_on_smaller_inputs_and_on_one_sample_is_still_pruned(
    images, monkeypatch
):
    def fussy(m, x):
        y = m.z(m.a(x)[:, :, 7, 7]).squeeze()
        assert y.dim() == 2
        return y

    monkeypatch.setattr(speed, "time_together", time_together)
    summary = prune(
        Net(fussy, a=conv_bn(3, 16), z=nn.Linear(16, 4)), images, runtime="torch"
    ).summary
    assert "resolution" not in summary.models and summary.final.latency is None


def test_a_result_can_be_pickled_and_is_saved_even_without_its_report(
    default_run, tiny_net, tmp_path, monkeypatch
):
    result = pickle.loads(pickle.dumps(default_run))
    monkeypatch.setattr("amc.report.page.render", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="without its report"):
        path = result.save(tmp_path)
    assert same_weights(amc.load(path, model=tiny_net), default_run.model)


class Stereo(nn.Module):
    """Two images through one trunk, and a number beside them."""

    def __init__(self):
        super().__init__()
        self.trunk, self.head = conv_bn(3, 16, 3), conv(32, 2)

    def forward(self, left, right, scale):
        features = torch.cat([self.trunk(left), self.trunk(right)], 1)
        return {"depth": self.head(features) * scale.view(-1, 1, 1, 1)}


def test_dict_batches_with_several_inputs(images):
    inputs = images, 3 * images.flip(0), torch.rand(64) + 1
    data = [
        dict(zip(("left", "right", "scale"), row, strict=True)) for row in zip(*inputs, strict=True)
    ]
    model = Stereo().eval()
    result = prune(model, torch.utils.data.DataLoader(data), flops=0.8)
    assert_within_budget(result, model, *inputs)
    found, wanted = result.model(*inputs)["depth"], model(*inputs)["depth"]
    assert (found - wanted).square().mean() < 0.05 * wanted.var()


@pytest.fixture
def timed(tiny_net, images, monkeypatch):
    """Runs under a clock that ticks for each 8 samples through a model, and at no other time."""
    ticks, score = [0.0], RotatingScore.__call__

    def never_remembered(self, policy, rng):
        rng.random()
        return score(self, policy, rng)

    monkeypatch.setattr(RotatingScore, "__call__", never_remembered)  # so each episode ticks
    monkeypatch.setattr(time, "monotonic", lambda: sum(ticks))

    class Ticking(amc.Adapter):
        def build(self):
            return copy.deepcopy(tiny_net)

        def forward(self, model, batch):
            ticks.append(len(batch) / 8)
            return model(batch)

    return lambda limit, **options: prune(Ticking(), images, time_limit=limit, **options).summary


def test_a_time_limit_is_kept_and_more_time_buys_more_work(timed):
    short, long = (timed(limit, agent="random") for limit in (160, 260))
    assert short.seconds["total"] <= 160 < long.seconds["total"] <= 260
    assert all(short.counts[count] < long.counts[count] for count in ("episodes", "recovery_steps"))


def test_a_time_limit_cuts_a_long_search_short(timed):
    summary = timed(160, agent="random", episodes=10_000, recover=False)
    assert summary.seconds["total"] <= 160 and 1 < summary.counts["episodes"] < 160


def test_a_time_limit_that_is_too_short_gives_one_that_will_do(timed):
    with pytest.raises(amc.AmcError, match="too short") as refusal:
        timed(5)
    needed = int(re.search(r"needs (\d+) s", str(refusal.value))[1])
    assert timed(needed).seconds["total"] <= needed
