"""What a run must meet: which layers it works on, what the rest costs, and the budget."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from amc.compression.layers import RECORD_BYTES, Form, LayerWeights
from amc.compression.packed import packed_bytes
from amc.compression.rounding import to_eight_bits, to_half
from amc.errors import AmcError
from amc.graph import Layer
from amc.graph.copying import clone
from amc.model.traced import TracedModel
from amc.settings import SIGNS, CompressSettings

FORMS: dict[str, Form] = {"none": "float", "codebook": "codebook", "ternary": "ternary"}
USUAL_SIZE, LEAST_BITS = 0.1, 2.5
"""Without a budget: this size, or more if the rest would leave a weight fewer bits."""
MIN_MATRIX = 256
"""A smaller matrix is not worth the error of 8 bits."""
SHAPE_BYTES = 8
FREE_BYTES, MAX_RATIO = 2**24, 800
"""With a margin, how far the reader lets a file expand. A kept weight takes at least a byte."""
SURGERY_BELOW_BITS = 1.0
"""With more bits a weight, the weights that are cut are too small to be missed."""


class Target:
    """Raises `AmcError` if the budget is out of reach."""

    def __init__(
        self,
        original: TracedModel,
        leave_alone: Sequence[str],
        pack: Callable[[nn.Module], bytes],
        original_bytes: int,
        settings: CompressSettings,
    ) -> None:
        model, layers = original.module, original.graph.layers
        self.quantize, self.in_bytes = settings.quantize, settings.params is None
        self.chosen = _choose(layers, leave_alone, settings.quantize)
        self._counts = {x.weight: model.get_parameter(x.weight).numel() for x in layers}
        self.weights = sum(self._counts.values())
        """How many there are in convolutions and linear layers."""
        worked_on = sum(self._counts[x.weight] for x in self.chosen)
        signs = self.finished(model)  # quick to pack
        for x in self.chosen:
            signs.get_parameter(x.weight).gt_(0)
        self._header = len(pack(signs)) - self._tensor_bytes(signs)
        rest = self._header + sum(map(self._most_bytes, self._others(model)))
        self.fixed = rest if self.in_bytes else self.weights - worked_on
        """What is not in the chosen layers costs at most this."""
        whole = original_bytes if self.in_bytes else self.weights
        self.budget = settings.limit.of(whole) if settings.limit else None
        if self.budget is None and self.quantize not in SIGNS:
            self.budget = max(int(USUAL_SIZE * whole), self.fixed + int(LEAST_BITS * worked_on / 8))

        self.surgery = self.quantize == "none" or not self.in_bytes
        """Whether the model is pruned and retrained before it is quantized."""
        if self.budget is None:
            return
        if self.quantize in FORMS:
            self.surgery |= 8 * (self.budget - self.fixed) < SURGERY_BELOW_BITS * worked_on
        floor = self.fixed + sum(self.cost(x, x.fewest) for x in self.layers(model))
        floor = max(floor, (4 * self.weights - FREE_BYTES) // MAX_RATIO)
        if settings.limit is None:
            self.budget = max(self.budget, floor)
        elif self.budget < floor:
            unit = "bytes" if self.in_bytes else "weights"
            percent = math.ceil(1e4 * floor / whole) / 100
            raise AmcError(
                f"{self.budget:,} {unit} are out of reach: with --quantize {self.quantize} this "
                f"model needs at least {floor:,}, which is {percent:g}%"
            )

    def layers(self, model: nn.Module) -> list[LayerWeights]:
        form = FORMS.get(self.quantize, "binary")
        return [
            LayerWeights(x, model.get_parameter(x.weight), form, self.surgery) for x in self.chosen
        ]

    def cost(self, x: LayerWeights, kept: int) -> int:
        return x.bytes(kept) if self.in_bytes else kept

    def nonzero(self, model: nn.Module) -> dict[str, tuple[int, int]]:
        """The weights kept, and all the weights, of each convolution and linear layer."""
        return {
            name: (int(model.get_parameter(name).count_nonzero()), count)
            for name, count in self._counts.items()
        }

    @torch.no_grad()
    def finished(self, model: nn.Module) -> nn.Module:
        """A copy as the file will hold it: other matrices have 8 bits, and vectors 16."""
        model = clone(model).requires_grad_(False)
        for x in self._others(model) if self.quantize != "none" else ():
            x.copy_(to_eight_bits(x) if _is_matrix(x) else to_half(x))
        return model

    def excess(self, model: nn.Module) -> int:
        """By how many bytes the model's file is too large."""
        if self.budget is None or not self.in_bytes:
            return 0
        return self._header + self._tensor_bytes(self.finished(model)) - self.budget

    def _others(self, model: nn.Module) -> list[Tensor]:
        chosen = {id(model.get_parameter(x.weight)) for x in self.chosen}
        norms = [m for m in model.modules() if isinstance(m, _BatchNorm)]
        tensors = [*model.parameters(), *(x for norm in norms for x in norm.buffers(False))]
        return [x for x in tensors if x.is_floating_point() and id(x) not in chosen]

    def _tensor_bytes(self, model: nn.Module) -> int:
        chosen = [model.get_parameter(x.weight) for x in self.chosen]
        return sum(map(packed_bytes, chosen + self._others(model)))

    def _most_bytes(self, x: Tensor) -> int:
        """Of one of the other tensors, whatever training makes of it."""
        width = 4 if self.quantize == "none" or to_half(x) is x else 1 if _is_matrix(x) else 2
        return width * x.numel() + (RECORD_BYTES if _is_matrix(x) else SHAPE_BYTES)


def _is_matrix(x: Tensor) -> bool:
    return x.numel() >= MIN_MATRIX and x.squeeze().dim() > 1


def _choose(layers: Sequence[Layer], leave_alone: Sequence[str], quantize: str) -> list[Layer]:
    """The layers to prune and quantize. The others keep all their weights."""
    chosen = [
        x for x in layers if not any(fnmatchcase(f"{x.weight}.", f"{p}.*") for p in leave_alone)
    ]
    if quantize in SIGNS:  # As is usual, the first and last layers are spared: small, and fragile.
        inner = [x for x in layers if x.flops][1:-1]
        chosen = [x for x in chosen if x in inner and (quantize != "pattern" or x.kernel > 1)]
    if not chosen:
        raise AmcError(f"the model has no layer for --quantize {quantize} to work on")
    return chosen
