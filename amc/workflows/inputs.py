"""Open a verb's model and data, check that they belong together, and share the samples out."""

import copy
import json
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from amc import parallel
from amc.compression.packed import SUFFIX, pack
from amc.data import MIN_SAMPLES, Samples
from amc.data.batches import inputs_of, on_device
from amc.data.fingerprint import fingerprint
from amc.data.reading import read_ahead
from amc.data.resizing import Size, image_size, resized
from amc.data.splits import Plan, Splits, split
from amc.envs.adapters import Adapter, resolve, task_of
from amc.envs.adapters.named import NamedAdapter, in_registry
from amc.envs.adapters.options import restore_cropping
from amc.envs.adapters.user import as_given
from amc.errors import AmcError, users_code
from amc.graph.copying import clone
from amc.model.checks import settle_on_data
from amc.model.device import pick_device, restore_like
from amc.model.task import Task
from amc.model.traced import TracedModel, check_score, trace_model
from amc.pruning.candidate import Candidate, channels_of, compose
from amc.pruning.synthetic import batch_norms, synthesise
from amc.result import PrunedModel
from amc.settings import CompressSettings, Settings, Tuning, names_code
from amc.storage.changes import weights_hash
from amc.storage.files import MANIFEST, best_so_far
from amc.storage.run import Run
from amc.workflows.load import SavedRun
from amc.workflows.request import Inputs, refusal


@dataclass(frozen=True, eq=False)
class Source:
    """The model that a verb starts from, where it came from, and its samples."""

    adapter: Adapter
    model: nn.Module
    """It is never changed or run."""
    saved: SavedRun | None = None
    """The run that was named. `model` is its pruned model or, for fine-tuning, its original."""
    samples: Samples | None = None
    test: Samples | None = None
    no_weights: bool = False
    """Whether the model was named by its code alone, so that weights may have been forgotten."""

    @property
    def earlier(self) -> SavedRun | None:
        """The run whose pruned model this is."""
        return self.saved if self.saved and self.model is self.saved.pruned else None

    @property
    def size(self) -> Size | None:
        """The size of the model's images, if an earlier run has made them smaller."""
        return self.earlier.size if self.earlier else None

    def read(self, data: Any, run: Run, test: bool = False) -> Samples | None:
        if self.saved:
            samples = self.saved.samples(data, run.progress, test)
            return (
                samples.map(partial(resized, size=self.size)) if samples and self.size else samples
            )
        samples = self.adapter.samples(data, test, lambda: self.model)
        for note in samples.notes if samples else ():
            run.progress.note(note)
        return samples

    def finished(
        self, original: TracedModel, candidate: Candidate, size: Size | None
    ) -> PrunedModel:
        """The candidate as the user gets it. What was pruned from a run is described as a change
        to that run's own original, so that it loads without the run."""
        model, native = (
            restore_like(clone(candidate.model), self.model),
            image_size(original.example),
        )
        kept, resolution = channels_of(original.graph, candidate.keep), size or self.size
        found = PrunedModel(
            model, self.model, self.adapter, kept, resolution and [*resolution], native
        )
        if (run := self.earlier) is None:
            return found
        if sizes := run.checkpoint.resolution:
            native = sizes["original"][0], sizes["original"][1]
        example, adapter = resized(on_device(original.example, "cpu"), native), run.adapter
        first = trace_model(
            run.unpruned, task_of(adapter), example, pick_device("cpu"), adapter.leave_alone
        )
        return replace(
            found,
            original=run.unpruned,
            adapter=adapter,
            kept=compose(first.graph, run.checkpoint.kept, original.graph, kept),
            original_resolution=native,
            original_sha256=run.checkpoint.original_sha256,
        )

    def pack(self, model: nn.Module) -> bytes:
        """The `.amcz` file of a compressed copy of the model."""
        if (run := self.earlier) is None:
            return pack(self.model, model, self.adapter.source, self.adapter.preprocessing)
        saved = run.checkpoint
        described = saved.source, saved.preprocessing, saved.resolution, saved.original_sha256
        return pack(run.unpruned, model, *described)


def open_inputs(
    inputs: Inputs, settings: Settings | Tuning | CompressSettings, run: Run, trains: bool = True
) -> tuple[Source, Task, TracedModel]:
    """Raises `AmcError` if they will not do, or are not those that a resumed run began with."""
    began = (run.get("inputs") or {}) | (run.get("architecture") or {})
    source = _open_model(inputs, isinstance(settings, Tuning), began)
    adapter, device = source.adapter, pick_device(parallel.own_device(settings.device))
    run.claim_default(
        f"{source.saved.path.resolve().name if source.saved else adapter.name}-{settings.label}"
    )
    samples, test = source.read(inputs.data, run), source.read(inputs.test_data, run, test=True)
    no_weights = names_code(inputs.model) and not (source.saved or inputs.weights)
    source = replace(source, samples=samples, test=test, no_weights=no_weights)
    if samples is None:
        if isinstance(settings, Tuning) or getattr(settings, "max_drop", None):
            needing = "fine-tuning" if isinstance(settings, Tuning) else "--max-drop"
            raise AmcError(f"{needing} needs real samples: give --data")
        batch_norms(source.model)
    elif len(samples) < MIN_SAMPLES:
        raise AmcError(
            f"a run needs at least {MIN_SAMPLES} samples, and the data has {len(samples)}"
        )

    task, example = task_of(adapter), adapter.example(samples)
    original = trace_model(
        source.model, task, example, device, adapter.leave_alone, trains, run.progress
    )
    if test is not None:
        with users_code("running the model on the test data"):
            task.forward(original.module, on_device(adapter.example(test), device))
    for given in filter(None, (samples or Samples.of(example), test)):
        check_score(task, original.module, given, device)
    if run.folder or parallel.size() > 1:
        _check_unchanged(inputs, source, original, began, run)
    return source, task, original


def split_data(
    source: Source, task: Task, original: TracedModel, plan: Plan, seed: int, run: Run
) -> tuple[Task, Splits]:
    """Split the samples, making them first if there are none, and settle the task on them."""
    samples, progress = source.samples, run.progress
    if source.test is not None:
        read_ahead([source.test], progress, "read test data")
    if samples is None:
        make = partial(synthesise, original.module, source.adapter, plan.synthetic, seed, progress)
        samples = Samples.of(run.cached("synthetic", make))
    data = split(samples, plan, seed, source.test)
    code = source.adapter.source["model"] if source.no_weights else None
    task = settle_on_data(task, original, data, progress, code)
    return replace(task, kind=parallel.broadcast(task.kind)), data


def run_path(source: object) -> Path | None:
    """The path that `source` is, unless it is a model or names one."""
    if isinstance(source, os.PathLike):
        return Path(source).expanduser()
    if not isinstance(source, str) or in_registry(source) or names_code(source):
        return None
    path = Path(source).expanduser()
    is_run = len(path.parts) > 1 or path.suffix == SUFFIX or os.path.lexists(path / MANIFEST)
    return path if is_run else None


def _open_model(inputs: Inputs, as_teacher: bool, began: dict[str, Any]) -> Source:
    path, model = Path(inputs.run).expanduser() if inputs.run else None, inputs.model
    if path is None and (path := run_path(model)):
        model = None
    preprocessing = inputs.input_size, inputs.mean, inputs.std
    if path is None:
        if model is None or as_teacher:
            wanted = "the run to fine-tune" if as_teacher else "a model to prune"
            raise AmcError(f"name {wanted}, or a run to resume")
        adapter = resolve(model, inputs.weights, *preprocessing)
        if began and isinstance(adapter, NamedAdapter):
            restore_cropping(adapter, began["preprocessing"] or {})
        built = adapter.build()
        if began and began["weights"] != weights_hash(built)[:16]:
            built = (adapter := as_given(adapter)).build()  # version 0.4.0 may have begun the run
        return Source(adapter, built)
    if any(option is not None for option in preprocessing):
        raise AmcError("a run brings its own preprocessing: leave out its size, mean and std")
    if path.is_file() or (best_so_far(path) and not ((path / MANIFEST).exists() or as_teacher)):
        raise AmcError(f"{path} is not the folder of a finished run, which this command needs")
    saved = SavedRun(path, model, inputs.weights)
    if as_teacher:
        return Source(*saved.original(), saved)
    adapter = copy.copy(saved.adapter)
    if saved.size and adapter.input_size:
        adapter.input_size = adapter.input_size[0], *saved.size
    return Source(adapter, saved.pruned, saved)


def _check_unchanged(
    inputs: Inputs, source: Source, original: TracedModel, began: dict[str, Any], run: Run
) -> None:
    """Note what the inputs are. Raise if they were others before, or are in another process."""
    data = {"data": (inputs.data, source.samples), "test data": (inputs.test_data, source.test)}
    model = source.saved.pruned if source.saved else source.model
    tuned = source.saved and not source.earlier
    found = {  # a change in one may change the later ones, so the first is named
        "weights to fine-tune" if tuned else "weights": weights_hash(model)[:16],
        "preprocessing": source.adapter.preprocessing,
        **{name: fingerprint(*given) for name, given in data.items()},
        "architecture": original.graph.signature(),
    }
    found = json.loads(json.dumps(found))
    if any(each != found for each in parallel.gather(found)):
        raise AmcError("the processes have different data or models: each needs all of both")
    for name, before in began.items():
        if (now := found.get(name)) == before:
            continue
        if name == "architecture" and "calls" in now and "operators" in before:
            before = now | {"groups": before["groups"]}  # see `ChannelGraph.is_plain`
        elif name in data and (samples := data[name][1]):  # version 0.4.0 ignored some labels
            now = before if fingerprint(data[name][0], samples.map(inputs_of)) == before else now
        if now != before:
            raise refusal(run.folder, name, before, now)
    if not began:
        run.put("inputs", found)
