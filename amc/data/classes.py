"""Which of the model's classes each name stands for, and whether labels can be believed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from unicodedata import normalize

import numpy as np

IMAGENET_CLASSES = 1000
UNLIKELY = 1e-4
CONSTANT_MISSES = 20
ASKED = 64
"""How many samples the model is shown where the order of the names is in doubt."""

composed = partial(normalize, "NFC")
"""macOS may spell é in a file's name as e and an accent."""

Classify = Callable[[np.ndarray], list[int]]
"""The model's top class for the samples at these indices."""


def number_labels(
    labels: Sequence[str], every: Sequence[str], outputs: int | None, classify: Classify
) -> np.ndarray | str:
    """Call `number_classes` on each sample's name. `every` may have names that they lack."""
    found, ids = np.unique([composed(label) for label in labels], return_inverse=True)
    return number_classes(found.tolist(), ids, list(set(map(composed, every))), outputs, classify)


def number_classes(
    found: list[str],
    ids: np.ndarray,
    training: list[str],
    outputs: int | None,
    classify: Classify,
) -> np.ndarray | str:
    """The class of each sample, or the reason why that cannot be known.

    Sample `i` has the name `found[ids[i]]`. `training` are the names in the training data, such
    as the folders of train/, where those found are of a val/ beside it.
    """
    if outputs is None:
        return "the model is not a classifier"
    if outputs == IMAGENET_CLASSES:
        from timm.data import ImageNetInfo

        index = {name: i for i, name in enumerate(ImageNetInfo().label_names())}
        if stranger := next((name for name in found if name not in index), None):
            return f"the model has ImageNet's 1,000 outputs, and {stranger} is none of their ids"
        return np.array([index[name] for name in found], np.int64)[ids]
    names = training if len(training) == outputs else found
    if len(names) != outputs:
        return f"there are {len(names)} of them, and the model has {outputs} classes"
    known = set(map(composed, names))
    if stranger := next((name for name in found if composed(name) not in known), None):
        return f"{stranger} is none of the classes in the training folder beside it"

    orders = [sorted(names), sorted(names, key=composed)]
    orders += [sorted(names, key=int)] if all(name.isdecimal() for name in names) else []
    indices = [{composed(name): i for i, name in enumerate(order)} for order in orders]
    numberings = sorted({tuple(index[composed(name)] for name in found) for index in indices})
    if len(numberings) == 1:
        return np.array(numberings[0], np.int64)[ids]
    # Training scripts differ here, and only the model knows which order it learned.
    rows = np.flatnonzero(np.ptp(numberings, axis=0)[ids])
    rows = rows[:: len(rows) // ASKED + 1]
    answers = classify(rows)
    hits = {each: int((np.array(each)[ids[rows]] == answers).sum()) for each in numberings}
    best, second, *_ = sorted(hits, key=hits.__getitem__, reverse=True)
    if hits[best] >= 2 * hits[second] + 4:
        return np.array(best, np.int64)[ids]
    return (
        "their names sort in more than one way, and the model's answers fit none; "
        "start them with numbers, padded with zeros"
    )


def guessing(labels: Sequence[int], answers: Sequence[int], classes: int) -> str | None:
    """How the answers are no better than a guess, if they are not."""
    count, hits = len(labels), sum(a == b for a, b in zip(labels, answers, strict=True))
    scored = f"scores {hits / count:.1%} on {count} labelled samples"
    if hits / count < 1 / classes + 0.02 + 1.5 * chance_error(classes, count):
        return f"{scored}, where guessing among {classes} classes scores {1 / classes:.1%}"
    # Among uneven classes, always naming the largest scores well.
    if len(set(answers)) == 1 and count - hits >= CONSTANT_MISSES:
        return f"{scored} by guessing class {answers[0]} for every one"
    return None


def chance_error(classes: int, count: int) -> float:
    """The standard error of a guesser's accuracy."""
    return math.sqrt((classes - 1) / count) / classes


def misnumbered(labels: Sequence[int], answers: Sequence[int]) -> str | None:
    """How the labels show that they are not numbered as the model's classes are, if they do.

    A weak model may take most of one class for another. But it does not then miss that other one.
    """
    table: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for label, answer in zip(labels, answers, strict=True):
        table[label][answer] += 1
    for label, row in sorted(table.items()):
        [(answer, taken)] = row.most_common(1)
        own = table.get(answer, Counter())
        n, m, hits = row.total(), own.total(), own[answer]
        if 2 * taken <= n or 2 * hits >= m:
            continue
        # As in Fisher's exact test: how likely this is if the model treats both labels alike.
        if math.comb(n, taken) * math.comb(m, hits) / math.comb(n + m, taken + hits) < UNLIKELY:
            return (
                f"gives class {answer} for {taken} of {n} samples labelled {label}, "
                f"but for {hits} of {m} labelled {answer}"
            )
    return None
