"""Weight norm, spectral norm, other parametrizations and masks are folded and pruned through."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import amc
from amc.envs.adapters import resolve
from amc.storage.checkpoint import write_checkpoint
from amc.workflows.load import SavedRun

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
INPUTS = torch.randn(64, 4, 9, generator=torch.Generator().manual_seed(0))

WRAPS = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm hook": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "spectral_norm hook": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "bias": lambda m: parametrize.register_parametrization(m, "bias", nn.Softplus()),
    "mask": lambda m: prune.l1_unstructured(prune.l1_unstructured(m, "weight", 0.3), "bias", 2),
    "mask on weight_norm": lambda m: prune.identity(nn.utils.weight_norm(m), "weight_v"),
}


def make(wrap, seed=0):
    torch.manual_seed(seed)
    first, second = wrap(nn.Conv1d(4, 19, 3)), wrap(nn.Conv1d(19, 21, 3))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Conv1d(21, 2, 1))


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_the_built_model_is_plain_and_the_given_one_untouched(wrap, tmp_path):
    model = make(wrap)
    model(INPUTS)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    built = [resolve(model).build(), resolve(make(wrap, 1), tmp_path / "weights.pt").build()]
    assert model.training
    torch.testing.assert_close(model.state_dict(), torch.load(tmp_path / "weights.pt"))
    for each in built:
        torch.testing.assert_close(each(INPUTS), model.eval()(INPUTS))
        assert type(each[0]) is nn.Conv1d
        each.load_state_dict(make(lambda layer: layer).state_dict())
        torch.save(each, io.BytesIO())


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_a_recurrent_layer_runs_on_its_folded_weight(wrap):
    model = wrap(nn.GRU(9, 5), "weight_hh_l0")
    torch.testing.assert_close(resolve(model).build()(INPUTS), model(INPUTS))


def test_a_mask_leaves_a_tied_weight_alone():
    model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[0], "weight", 0.5)
    torch.testing.assert_close(resolve(model).build()(INPUTS), model(INPUTS))


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm hook", "mask"])
def test_a_run_prunes_through_them_and_loads(name, tmp_path):
    model = make(WRAPS[name])
    result = amc.prune(model, INPUTS, flops=0.3, episodes=2, recover=False, out=tmp_path / "run")
    assert result.model[0].out_channels < 19 and result.model[2].out_channels < 21
    loaded = amc.load(tmp_path / "run", model=make(WRAPS[name], 1))
    assert torch.equal(loaded(INPUTS), result.model(INPUTS))
    assert SavedRun(tmp_path / "run", model, None).original()


def counted(layer):
    for name in ("total_ops", "total_params"):
        layer.register_buffer(name, torch.zeros(1))
    return layer


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, nn.utils.weight_norm, counted])
def test_a_checkpoint_of_the_model_as_it_was_given_opens(wrap, tmp_path):
    """Version 0.4.0 wrote these."""
    model = make(wrap).eval()
    write_checkpoint(tmp_path, model, model, {}, None, {})
    assert torch.equal(amc.load(tmp_path, model=make(wrap, 1))(INPUTS), model(INPUTS))
    assert SavedRun(tmp_path, model, None).original()
