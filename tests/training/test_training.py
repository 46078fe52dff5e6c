"""Recovery: augmentation, the optimiser and the distillation loop."""

import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from support.networks import classifier, conv_bn
from support.oracle import fit_statistics
from torch import nn
from torch.nn import functional as F

import amc
from amc import parallel
from amc.data import Samples
from amc.envs.allocation import sensitivity
from amc.model.device import working
from amc.storage.run import Run
from amc.training import loop
from amc.training.augment import augment, mix, warp
from amc.training.distil import Student
from amc.training.loader import Loader
from amc.training.loop import Schedule, Trainer
from amc.training.optimizer import WhitenedAdam
from amc.training.recipes import Recipe
from amc.workflows import effort
from amc.workflows.effort import make_plan
from amc.workflows.prune import prepare
from amc.workflows.request import Inputs


def as_process(rank, size):
    """Take one process's share of the work, where that needs no word with the others."""
    return patch.multiple(parallel, rank=lambda: rank, size=lambda: size)


def augmented(batch, small=False):
    return augment(batch, small, torch.Generator().manual_seed(0))


def placement(cut, image):
    """Where `cut` lies in `image` and whether it is mirrored; None if it is no part of it."""
    windows = image.unfold(1, cut.shape[1], 1).unfold(2, cut.shape[2], 1).movedim(0, 2)
    for flipped in (False, True):
        found = (windows == (cut.flip(-1) if flipped else cut)).flatten(2).all(2).nonzero()
        if len(found):
            return *found[0].tolist(), flipped
    return None


@pytest.mark.parametrize(("channels", "flips"), [(3, {False, True}), (1, {False})])
def test_images_are_shifted_and_only_colour_ones_are_flipped(channels, flips):
    images = torch.arange(16.0 * channels * 256).view(16, channels, 16, 16)
    cuts = augmented(images)
    assert cuts.shape == images.shape
    found = [placement(cut[:, 4:-4, 4:-4], image) for cut, image in zip(cuts, images, strict=True)]
    assert None not in found and len(set(found)) > 4
    assert {flipped for *_, flipped in found} == flips


def test_the_images_of_one_sample_move_together_and_nothing_else_moves(tiny_images):
    batch = {"left": tiny_images, "right": tiny_images + 1, "label": torch.arange(256)}
    found = augmented(batch)
    assert not torch.equal(found["left"], tiny_images)
    assert torch.equal(found["right"], found["left"] + 1)
    assert torch.equal(found["label"], batch["label"])


@pytest.mark.parametrize(
    "batch", [torch.rand(4, 9), torch.rand(4, 2, 32), [torch.rand(4, 3, n, n) for n in (16, 8)]]
)
def test_other_inputs_are_left_as_they_are(batch):
    torch.testing.assert_close(augmented(batch), batch, rtol=0, atol=0)


def test_only_large_images_are_cut_smaller():
    assert 100 < augmented(torch.zeros(1, 3, 224, 224), small=True).shape[-1] < 224
    assert augmented(torch.zeros(1, 3, 32, 32), small=True).shape[-1] == 32


def pruner_of(model, inputs, **options):
    """A run's pruner, and the problem that it poses."""
    settings = amc.Settings(device="cpu", recover=False, **options)
    with working(settings.seed, settings.device):
        _, pruner, [limits] = prepare(Inputs(model=model, data=inputs), settings, Run())
        return pruner, pruner.pose(pruner.budget(limits, None), pruner.scorer)


def recover_for(steps, monkeypatch):
    monkeypatch.setattr(
        effort, "make_plan", lambda *a: replace(make_plan(*a), recovery_steps=steps)
    )


def losses_while_fitting(scale):
    """A last layer starts at half its weights. Its inputs are correlated, and `scale` in size."""
    torch.manual_seed(0)
    inputs = torch.randn(128, 16)
    teacher = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4)).requires_grad_(False)
    teacher[0].weight.add_(teacher[0].weight[0].clone()).mul_(scale)
    teacher[0].bias.mul_(scale)
    teacher[1].weight.div_(scale)
    (pruner, problem), student = pruner_of(teacher, inputs), copy.deepcopy(teacher)
    keep = pruner.scorer.evaluator.build(problem.full).keep
    student[1].weight.mul_(0.5).requires_grad_()
    optimizer = WhitenedAdam(student, pruner.statistics.values(), keep)
    losses = []
    for learning_rate in torch.linspace(0.2, 0, 80).tolist():
        losses.append(F.mse_loss(student(inputs), teacher(inputs)))
        losses[-1].backward()
        optimizer.step(learning_rate)
    assert torch.equal(student[0].weight, teacher[0].weight)
    return torch.stack(losses).detach()


def test_the_optimiser_converges_at_one_learning_rate_whatever_the_scale_of_the_inputs():
    small, large = losses_while_fitting(0.01), losses_while_fitting(100)
    assert small[-1] < 0.01 * small[0]
    torch.testing.assert_close(small / small[0], large / large[0], rtol=0, atol=0.01)


def distilled(model, inputs, steps, **recipe):
    """The pruned model, and a trained copy."""
    pruner, problem = pruner_of(model, inputs, flops=0.3)
    candidate, teacher = pruner.scorer.finish(sensitivity(problem)), pruner.original
    pruned, keep, samples = candidate.model, candidate.keep, Samples.of(inputs)
    before = copy.deepcopy([teacher.module.state_dict(), pruned.state_dict()])
    student = Student(pruned, teacher, pruner.scorer.task, keep)
    optimizer = WhitenedAdam(student.model, pruner.statistics.values(), keep)
    shares = Trainer(student, optimizer, samples, Recipe(**recipe), 0).run(Schedule(steps))
    assert list(shares) == [step / steps for step in range(1, steps + 1)]
    after = [teacher.module.state_dict(), pruned.state_dict()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    return pruned, student.model


def test_distillation_follows_the_original_better_on_unseen_images(tiny_net, tiny_images):
    seen, unseen = tiny_images.split(128)
    models = distilled(tiny_net, seen, 100)
    before, after = (F.mse_loss(model(unseen), tiny_net(unseen)) for model in models)
    assert after < 0.8 * before


def test_a_learning_rate_that_is_too_high_backs_off(tiny_net, tiny_images):
    seen, unseen = tiny_images.split(128)
    watched = distilled(tiny_net, seen, 70, learning_rate=0.3)[1]
    blind = distilled(tiny_net, seen, 70, learning_rate=0.3, tolerated_rise=float("inf"))[1]
    assert F.mse_loss(watched(unseen), tiny_net(unseen)) < F.mse_loss(
        blind(unseen), tiny_net(unseen)
    )


def test_a_model_that_takes_only_one_large_size_is_trained_at_that_size():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 32, 32), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4))
    pruned, trained = distilled(model, torch.randn(64, 1, 128, 128), 2)
    assert not torch.equal(trained[-1].weight, pruned[-1].weight)


def test_a_mixed_image_has_the_share_of_itself_that_is_reported():
    images = torch.arange(32.0).view(32, 1, 1, 1).expand(32, 3, 16, 16)
    (mixed, labels), share = mix((images, torch.arange(32)), torch.Generator().manual_seed(0))
    own, other = torch.arange(32.0), (torch.arange(32) ^ 1).float()
    torch.testing.assert_close(mixed.mean((1, 2, 3)), share * own + (1 - share) * other)
    assert 0.4 < share.min() < share.max() == 1 and torch.equal(labels, torch.arange(32))


def test_two_processes_warp_and_mix_as_one_does(tiny_images):
    def changed(images, rank, size):
        generator = torch.Generator().manual_seed(0)
        with as_process(rank, size):
            return mix(augment(warp(images, generator), False, generator), generator)[0]

    whole, halves = changed(tiny_images, 0, 1), enumerate(tiny_images.chunk(2))
    assert not torch.allclose(whole, tiny_images)
    torch.testing.assert_close(torch.cat([changed(x, i, 2) for i, x in halves]), whole)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_readers_and_two_processes_see_the_batches_of_one_process(monkeypatch):
    def batches(rank=0, size=1):
        samples, generator = Samples.of(torch.arange(20)), torch.Generator().manual_seed(0)
        with as_process(rank, size):
            loader = Loader(samples, 8, torch.device("cpu"), generator)
            return torch.stack([next(loader) for _ in range(5)])

    alone = batches()
    assert len(alone[:2].unique()) == 16 and not torch.equal(alone[:2], alone[2:4])
    assert torch.equal(torch.cat([batches(rank, 2) for rank in (0, 1)], 1), alone)
    monkeypatch.setattr(Loader, "_readers", lambda _: 1)
    assert torch.equal(batches(), alone)


def test_a_deep_model_recovers_on_varied_images(tiny_images, monkeypatch):
    torch.manual_seed(0)
    blocks = [conv_bn(3, 16, 3), *(conv_bn(16, 16, 1) for _ in range(8))]
    model = fit_statistics(classifier(*blocks, features=16), tiny_images).eval()
    (seen, unseen), mixed = tiny_images.split(128), []
    monkeypatch.setattr(loop, "mix", lambda *args: mixed.append(None) or mix(*args))
    recover_for(100, monkeypatch)
    options = {"agent": "sensitivity", "flops": 0.6, "test_data": unseen}
    metrics = amc.prune(model, seen, **options).summary.models
    assert metrics["recovered"].divergence < 0.9 * metrics["pruned"].divergence
    assert len(mixed) == 1 + 80  # the trial batch, and all but the last fifth


def test_a_model_that_takes_the_root_of_its_pixels_is_not_tinted(tiny_images, monkeypatch):
    torch.manual_seed(0)
    blocks, images = [conv_bn(3, 16, 3), *(conv_bn(16, 16, 1) for _ in range(8))], tiny_images.abs()
    model = classifier(*blocks, features=16)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].sqrt())
    recover_for(50, monkeypatch)
    model = fit_statistics(model, images).eval()
    metrics = amc.prune(model, images, agent="sensitivity").summary.models
    assert metrics["recovered"].divergence < metrics["pruned"].divergence


def test_a_batch_may_be_larger_than_the_data():
    loader = Loader(
        Samples.of(torch.arange(5.0)[:, None]), 12, torch.device("cpu"), torch.Generator()
    )
    for _ in range(2):
        assert sorted(next(loader).flatten().long().bincount().tolist()) == [2, 2, 2, 3, 3]
