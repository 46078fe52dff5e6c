"""Starting, breaking and comparing tiny runs."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import amc
from amc.progress import Progress
from amc.workflows.prune import prune_model
from amc.workflows.request import open_request


def prune(model, data, **options):
    return amc.prune(model, data, **{"agent": "sensitivity", "device": "cpu"} | options)


def run_with(progress, model, data, settings):
    with open_request(amc.Settings, {"model": model, "data": data, **vars(settings)}) as request:
        return request.perform(prune_model, progress)


def flops_of(model, *inputs):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(*inputs)
    return counter.get_total_flops() // 2 // len(inputs[0])


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def breaking(monkeypatch, owner, method, call, error=KeyboardInterrupt):
    """Raise on that call, once. The list that is returned grows with each call."""
    original, calls = getattr(owner, method), []

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, counted)
    return calls


class Notes(Progress, list):
    note = list.append
