"""Tensors, datasets, loaders and iterables as samples."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from amc.data import Samples, datasets
from amc.data.datasets import from_object
from amc.errors import AmcError

X = torch.arange(40.0).view(10, 4)
Y = torch.arange(10)


class Computed(Dataset):
    def __init__(self, item, length=10):
        self.item, self.length, self.reads = item, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.item(index)


class Endless(IterableDataset):
    def __iter__(self):
        return ((torch.rand(2), i) for i in itertools.count())


def test_views_compose_like_tensor_indexing():
    x, y = Samples.of((X, Y))[2:][np.array([5, 0, -1, 3])][::-1].batch()
    assert y.tolist() == [5, 9, 2, 7]
    assert torch.equal(x, X[y])
    assert [len(batch) for batch in Samples.of(X).batches(4)] == [4, 4, 2]


def test_writing_to_a_batch_changes_nothing():
    for samples in (Samples.of((X,)), from_object(TensorDataset(X))):
        samples.batch()[0].zero_()
        assert samples.batch()[0].sum() == 780


@pytest.mark.parametrize(
    "data",
    [
        (X.double(), Y),
        (X.numpy(), Y.numpy()),
        TensorDataset(X.half(), Y),
        DataLoader(TensorDataset(X, Y), batch_size=3, shuffle=True, drop_last=True),
        DataLoader(Computed(lambda i: (X[2 * i : 2 * i + 2], Y[2 * i : 2 * i + 2]), 5), None),
        [(X[:7], Y[:7]), (X[7:], Y[7:])],
    ],
)
def test_every_form_gives_the_same_samples(data):
    x, y = from_object(data).batch()
    assert x.dtype == torch.float32
    assert torch.equal(x, X) and torch.equal(y, Y)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "sampler": SubsetRandomSampler([7, 1, 4])},
        {"batch_size": 2, "sampler": SubsetRandomSampler(torch.tensor([7, 1, 4]))},
        {"batch_size": 2, "sampler": WeightedRandomSampler((Y % 3 == 1).float(), 99)},
        {"batch_sampler": BatchSampler([7, 1, 4], 2, drop_last=False)},
    ],
)
def test_only_what_the_sampler_draws_and_each_once(options):
    _, y = from_object(DataLoader(TensorDataset(X, Y), **options)).batch()
    assert y.tolist() == [1, 4, 7]


def test_collate_fn_sees_fresh_samples_every_time():
    def collate(items):
        for _, boxes in items:
            boxes += 100
        return {"image": torch.stack([x for x, _ in items]), "targets": [b for _, b in items]}

    dataset = Computed(lambda i: (X[i], torch.zeros(i, 4)))
    samples = from_object(DataLoader(dataset, batch_size=4, collate_fn=collate))[[3, 1]]
    for _ in range(2):
        assert [boxes.sum() for boxes in samples.batch()["targets"]] == [1200, 400]


@pytest.mark.parametrize("size", [2, 5])
def test_per_image_targets_follow_their_images(size):
    batches = [
        (X[rows], [{"boxes": torch.ones(i, 4)} for i in rows], [f"{i}.png" for i in rows])
        for rows in (part.tolist() for part in Y.split(size))
    ]
    x, targets, names = from_object(iter(batches))[[9, 0, 4]].batch()
    assert torch.equal(x, X[[9, 0, 4]])
    assert [len(target["boxes"]) for target in targets] == [9, 0, 4]
    assert names == ["9.png", "0.png", "4.png"]


def test_a_huge_dataset_is_read_only_where_asked_and_once():
    dataset = Computed(lambda i: torch.tensor([i]), length=10**12)
    samples = from_object(DataLoader(dataset, batch_size=8, shuffle=True))[5:][[10**11, 0]]
    for _ in range(2):
        assert samples.batch().flatten().tolist() == [10**11 + 5, 5]
    assert dataset.reads == 2


def test_the_cache_keeps_no_more_than_fits(monkeypatch):
    monkeypatch.setattr(datasets, "CACHE_BYTES", 14_000)
    dataset = Computed(lambda i: torch.zeros(1000))
    samples = from_object(dataset)
    samples.batch(), samples.batch()
    assert dataset.reads == 10 + 7


def test_augmentation_repeats_without_a_cache_and_leaves_the_generators_alone(monkeypatch):
    monkeypatch.setattr(datasets, "CACHE_BYTES", 0)
    dataset = Computed(lambda i: torch.tensor([random.random(), np.random.rand(), torch.rand(())]))

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def draw(seed):
        torch.manual_seed(seed)
        before = states()
        samples = from_object(dataset)
        batch = samples.batch()
        assert torch.equal(samples[[7, 2]].batch(), batch[[7, 2]])
        assert states() == before
        return batch

    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
    assert len(draw(0).unique(dim=0)) == 10


@pytest.mark.parametrize(
    "data", [Endless(), DataLoader(Endless(), 4), itertools.repeat((X[:4], Y[:4]))]
)
def test_an_endless_stream_is_read_up_to_the_cap(data, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_STREAMED", 20)
    torch.manual_seed(0)
    samples = from_object(data)
    assert len(samples) == 20 and "first 20" in samples[:3].notes[0]
    assert torch.equal(samples.batch()[0], from_object(data).batch()[0])


def test_non_finite_inputs_are_located_and_targets_are_exempt():
    bad = X.clone()
    bad[6, 1] = torch.inf
    with pytest.raises(AmcError, match=r"input\['depth'\] of sample 6"):
        Samples.of({"image": X, "depth": bad})
    with pytest.raises(AmcError, match="sample 6"):
        from_object(TensorDataset(bad))[4:].batch()
    assert len(Samples.of((X, bad))) == 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3, "not int"),
        ([], "empty"),
        ((X, Y[:5]), "10 entries"),
        ([X, X[:, :2]], "cannot be joined"),
        (Computed(lambda i: torch.zeros(i + 1)), "one size"),
        (Computed(lambda i: Image.new("RGB", (4, 4))), "must be tensors"),
        (Computed(lambda i: 1 / (i - 3)), r"reading sample 3 failed at .*objects.py:\d+: Zero"),
        (DataLoader(X, 2, collate_fn=lambda items: items[99]), "batching .* IndexError"),
        ((1 / 0 for _ in X), "reading the data failed"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(AmcError, match=message):
        from_object(data).batch()
