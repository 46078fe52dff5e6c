"""A peer's row: prune, recalibrate, train for as long as AMC's recovery took, and measure."""

import copy
import itertools
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from torch import nn
from torch.nn import functional as F

from amc.data import Samples
from amc.envs.adapters import resolve, task_of
from amc.model.device import fast, working
from amc.model.kinds import Classes
from amc.training.augment import augment
from amc.workflows.measure import measure

BATCH = 16
SCORING_IMAGES = {"fastnas": 32}
"""For ranking channels and choosing among settings; 64 unless given here."""
RECALIBRATION_IMAGES = 256
LEARNING_RATE = 3e-4
CPU = torch.device("cpu")


def peer_row(
    data: Path, case: Any, flops: float, method: str, seed: int, recovery: float
) -> dict[str, Any]:
    """Peers get labels, and the memory layout and allocator settings that AMC runs with."""
    adapter = resolve(case.model, case.weights and data / case.weights)
    train, test = adapter.samples(data / case.train), adapter.samples(data / case.test, test=True)
    train = train[np.random.default_rng(seed).permutation(len(train))]
    original = adapter.build().eval()
    with working(seed), torch.enable_grad():
        start = time.perf_counter()
        batches = [tuple(batch) for batch in train[:RECALIBRATION_IMAGES].batches(BATCH)]
        scoring = batches[: SCORING_IMAGES.get(method, 64) // BATCH]
        scoring = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in scoring]
        if method == "fastnas":
            pruned = peers.fastnas(original, scoring, flops)
        else:
            pruned = peers.torch_pruning(original, method, scoring, flops)
        models = {"pruned": peers.recalibrate(fast(pruned, CPU), batches)}
        if recovery:
            trained = fine_tune(copy.deepcopy(models["pruned"]), original, train, recovery, seed)
            models["recovered"] = peers.recalibrate(trained, batches)
        seconds = time.perf_counter() - start
        task = replace(task_of(adapter), kind=Classes())
        figures = measure(task, original, models, test, CPU)
    found = {name: asdict(each) for name, each in figures.items()}
    return {"models": found, "seconds": round(seconds, 1), "phases": {"recover": recovery}}


def fine_tune(
    model: nn.Module, original: nn.Module, train: Samples, seconds: float, seed: int
) -> nn.Module:
    """The usual recipe: Adam on cross-entropy plus distillation, decaying linearly."""
    teacher = fast(copy.deepcopy(original), CPU)
    optimizer = torch.optim.Adam(model.train().requires_grad_().parameters(), LEARNING_RATE)
    generator, start = torch.Generator().manual_seed(seed), time.perf_counter()
    for batch in itertools.cycle(train.batches(BATCH)):
        if (done := (time.perf_counter() - start) / seconds) >= 1:
            break
        inputs, labels = augment(batch, done < 0.9, generator)
        with torch.no_grad():
            soft = teacher(inputs).softmax(1)
        outputs = model(inputs)
        optimizer.zero_grad()
        (F.cross_entropy(outputs, soft) + 0.1 * F.cross_entropy(outputs, labels)).backward()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done)
        optimizer.step()
    return model
