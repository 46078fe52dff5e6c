"""How figures are put into words, alike in the terminal and in the report."""

import math
from collections import defaultdict
from typing import Literal

from amc.report.summary import Drop, Metrics, Summary, Worst

FEWEST_SAMPLES = 50
"""On fewer samples, a percentage is uncertain by 14 points or more, and is not shown."""
AGREEMENT = "Agreement is how often the top class is the original's; it is not accuracy."


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def speed_up(figures: Metrics, original: Metrics) -> str:
    if not (figures.latency and original.latency):
        return "-"
    return f"{original.latency / figures.latency:.2f}×"


def quality(figures: Metrics, samples: int) -> Literal["score", "agreement", "divergence"]:
    """The field that best says how good a model is, of those that so many samples can carry."""
    if samples >= FEWEST_SAMPLES and figures.score is not None:
        return "score"
    return (
        "agreement" if samples >= FEWEST_SAMPLES and figures.agreement is not None else "divergence"
    )


def shown_quality(summary: Summary) -> str | None:
    """The field to show. Synthetic images say nothing of real ones, and so give none."""
    return None if summary.measured_on == "synthetic" else quality(summary.final, summary.samples)


def shown_models(summary: Summary) -> dict[str, Metrics]:
    """Without a figure for quality, the rivals of the final model have nothing to show."""
    names = list(summary.models)
    return {
        n: summary.models[n] for n in (names if shown_quality(summary) else names[:1] + names[-1:])
    }


def quality_name(summary: Summary, field: str) -> str:
    return summary.metric if field == "score" else field


def quality_value(figures: Metrics, field: str) -> str:
    value = getattr(figures, field)
    return f"{value:.3g}" if field == "divergence" else percent(value)


def worth(summary: Summary) -> list[str]:
    """What a run's figures were measured on, and what follows from that."""
    samples = f"{summary.samples:,}"
    sentences = [
        {
            "synthetic": "The run had no real images, so no accuracy is claimed.",
            "test": f"Measured on {samples} samples of the test data.",
            "held-out": f"Measured on {samples} samples held out of the run's data. A model scores "
            "higher on samples that it was trained on: --test-data takes unseen ones.",
        }[summary.measured_on]
    ]
    if summary.measured_on != "synthetic":
        sentences += certainty(summary.final, summary.samples, summary.metric)
        if summary.outputs == "unknown" and summary.final.score is None:
            sentences.append("Nothing shows what the outputs mean, so no accuracy is claimed.")
    if summary.pruned_before:
        sentences.append(
            "The original here is the run's model: see amc eval for what pruning lost."
        )
    if summary.overlap:
        left_out = "They are left out." if summary.measured_on == "test" else "It is no test set."
        sentences.append(f"The run used {summary.overlap:,} samples of the test data. {left_out}")
    if "synthetic" in summary.counts:
        sentences.append(
            "Pruned with synthetic images: a few hundred real ones (--data) do better."
        )
    if summary.unrun:
        sentences.append(
            f"The adapter's forward does not run {', '.join(summary.unrun)}. "
            "Whatever could reach those layers was left whole."
        )
    return sentences


def certainty(figures: Metrics, samples: int, metric: str) -> list[str]:
    """How far a model's score can be trusted, and where it is worst."""
    field, sentences = quality(figures, samples), []
    if field == "divergence" and (figures.score, figures.agreement) != (None, None):
        name = "agreement" if figures.score is None else metric
        return [f"That is too few to show {name}, which needs {FEWEST_SAMPLES}."]
    if field == "agreement" or (field == "score" and metric == "top-1"):
        share = (getattr(figures, field) * samples + 2) / (samples + 4)  # Agresti and Coull, 1998
        half = 196 * math.sqrt(share * (1 - share) / (samples + 4))
        sentences.append(f"At 95% confidence, the last row is right to {half:.1f} points.")
    return sentences + (
        [worst(figures.worst)] if figures.worst and samples >= FEWEST_SAMPLES else []
    )


def worst(found: Worst) -> str:
    change = f"{found.metric} {percent(found.before)} to {percent(found.after)}"
    sentence = f"Worst {found.part}: {found.index}, {change} on {found.samples:,} samples."
    return sentence + (f" Too rare here to judge: {found.too_rare:,} more." * bool(found.too_rare))


def drop(found: Drop) -> str:
    """The loss with its interval, and what would narrow that."""
    interval = f"95% interval: {found.low:.1f} to {found.high:.1f}"
    sentence = f"The drop in {found.metric} is {found.points:.1f} points ({interval})."
    if found.enough is None:
        return sentence
    return f"{sentence} About {found.enough:,} samples would narrow it to a point each way."


def by_reason(frozen: dict[str, str]) -> dict[str, list[str]]:
    """The frozen layers, under each reason."""
    layers = defaultdict(list)
    for layer, reason in frozen.items():
        layers[reason].append(layer)
    return dict(layers)
