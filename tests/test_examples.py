"""The example adapters, from their files to a pruned model."""

import sys

import pytest
import torch
from support import ROOT
from torch.utils.flop_counter import FlopCounterMode

import amc
from amc.envs.adapters import resolve

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "name", ["segmentation.py:SegmentationAdapter", "detection.py:DetectionAdapter"]
)
def test_an_example_still_works_at_half_its_flops(name, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    adapter = resolve(f"{EXAMPLES}/{name}")
    result = amc.prune(adapter, flops=0.5, episodes=4, recover=False, device="cpu")
    batch = adapter.samples(None)[:64].batch()

    def measure(model):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            outputs = adapter.forward(model.eval(), batch)
        return adapter.score([(outputs, batch)]), counter.get_total_flops()

    (score, flops), (pruned_score, pruned_flops) = measure(result.original), measure(result.model)
    assert pruned_flops <= 0.5 * flops
    assert score > 0.8 and pruned_score > score - 0.1
    torch.testing.assert_close(
        adapter.build().state_dict(),
        result.original.state_dict(),
        rtol=0,
        atol=0,
        check_stride=False,
    )
