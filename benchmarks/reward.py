"""How well each error, on how many images, ranks policies as their held-out accuracy does.

    python benchmarks/reward.py DATA

DATA is as for accuracy.py. Only imagenet-train is read, so the choice owes nothing to test images.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
from tables import RESULTS, write_tables

from amc.envs.adapters import resolve
from amc.envs.warm_start import AroundSensitivity
from amc.model.device import working
from amc.search.scoring import ERRORS

POLICIES, SCORED, HELD_OUT = 20, 128, 400
SIZES = (8, 32, 128)


def spearman(a: list[float], b: list[float]) -> float:
    """Ties share their mean rank; a constant has no correlation."""
    ranks = [np.sign(np.subtract.outer(x, x)).sum(1) for x in (a, b)]
    return float(np.corrcoef(*ranks)[0, 1]) if all(r.any() for r in ranks) else 0.0


def main(data: Path) -> None:
    adapter, rng = resolve("mobilenetv2"), np.random.default_rng(0)
    samples = adapter.samples(data / "imagenet-train")
    samples = samples[rng.permutation(len(samples))]
    images, _ = samples[SCORED + HELD_OUT :].batch()
    env = gymnasium.make("amc:amc/ChannelPruning-v0", model=adapter, data=images, device="cpu")
    problem, env = env.unwrapped.problem, AroundSensitivity(env)
    scorer = problem.score.scorer
    # The env was given no labels, but the samples that are scored here have them.
    evaluator, task = scorer.evaluator, replace(scorer.task, has_targets=True)
    scored = evaluator.chunks(samples[:SCORED])
    held_out = evaluator.chunks(samples[SCORED : SCORED + HELD_OUT])

    outputs, truths = [], {"top1": [], "divergence": []}
    for spread in np.linspace(0.1, 0.7, POLICIES):  # as near to and far from the rule as a search
        env.reset(seed=0)
        for _ in problem.decisions:
            *_, info = env.step(rng.normal(0, spread, 1))
        outputs.append(evaluator.outputs(np.array(info["widths"]), scored))
        model = problem.build(info["widths"])
        finished = evaluator.run(model, held_out)
        for name, values in truths.items():
            values.append(ERRORS[name](task, finished, held_out))

    def correlation(error: str, size: int, truth: str) -> float:
        step = size // evaluator.chunk
        parts = [slice(i, i + step) for i in range(0, len(scored), step)]
        estimates = [[ERRORS[error](task, y[p], scored[p]) for y in outputs] for p in parts]
        return round(np.mean([spearman(e, truths[truth]) for e in estimates]).item(), 2)

    found = {
        error: {
            truth: {size: correlation(error, size, truth) for size in SIZES} for truth in truths
        }
        for error in ("top1", "top5", "divergence", "distance")
    }
    print(found)
    (RESULTS / "reward.json").write_text(json.dumps(found, indent=1) + "\n")
    write_tables()


if __name__ == "__main__":
    with working(0):
        main(Path(sys.argv[1]))
