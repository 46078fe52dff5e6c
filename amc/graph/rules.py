"""Which rule serves which operator."""

import re
from collections.abc import Callable

from amc.graph import layers, movement
from amc.graph.capture import UNKNOWN, Op
from amc.graph.flow import Flow

Rule = Callable[[Flow, Op], None]

_OPERATORS: dict[Rule, str] = {
    layers.layer: "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    layers.channelwise: "batch_norm instance_norm group_norm prelu",
    layers.layer_norm: "layer_norm rms_norm",
    # Beyond those that PyTorch tags as pointwise.
    layers.pointwise: """
        alpha_dropout bernoulli celu copy dropout elu empty_like expand_as feature_alpha_dropout
        feature_dropout fill floor_divide full_like gelu hardshrink hardsigmoid hardswish hardtanh
        leaky_relu log_sigmoid masked_fill mish multiply divide subtract normal ones_like rand_like
        randn_like relu6 rrelu rsub selu silu softplus softshrink threshold uniform where zero
        zeros_like __and__ __or__""",
    layers.reduce: """
        all amax amin any argmax argmin linalg_norm linalg_vector_norm logsumexp max mean min norm
        prod std std_mean sum var var_mean""",
    layers.along: "cumsum flip index_select log_softmax roll softmax sort topk",
    layers.resample: "grid_sampler",
    layers.matmul: "bmm matmul mm",
    layers.attention: "scaled_dot_product_attention",
    movement.reshape: "flatten reshape squeeze unflatten unsqueeze view reshape_as view_as",
    movement.permute: "movedim moveaxis mT numpy_T permute swapaxes swapdims t transpose",
    movement.concatenate: "cat concat concatenate stack",
    movement.split: "chunk split split_with_sizes",
    movement.take: "narrow slice",
    movement.select: "select unbind",
    movement.pad: "constant_pad_nd pad",
    movement.expand: """
        broadcast_to empty expand full new_empty new_full new_ones new_zeros ones rand randn repeat
        tile zeros""",
    movement.repeat_interleave: "repeat_interleave",
    movement.rearrange: "channel_shuffle glu pixel_shuffle pixel_unshuffle",
}
RULES = {name: rule for rule, names in _OPERATORS.items() for name in names.split()}
_SPATIAL = re.compile(r"(adaptive_)?(avg|max)_(un)?pool\dd(_with_indices)?|_?upsample_\w+\dd(_aa)?")


def rule_for(op: Op) -> Rule:
    """The rule that carries channels through `op`."""
    sizes = {n for value in (*op.inputs, *op.outputs) for n in value.shape}
    if op.sealed or UNKNOWN in sizes or not op.outputs or (0 in sizes and op.name != "cat"):
        return layers.unknown
    if _SPATIAL.fullmatch(op.name):
        return layers.spatial
    return RULES.get(op.name, layers.pointwise if op.pointwise else layers.unknown)
