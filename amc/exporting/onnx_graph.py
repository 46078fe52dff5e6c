"""A model as an ONNX graph, and a batch as that graph's inputs."""

from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from onnxruntime import InferenceSession
from torch import nn
from torch.export import ExportedProgram
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_unflatten

from amc.data import Batch, Forward
from amc.errors import AmcError
from amc.exporting.program import (
    exporting,
    named_inputs,
    named_outputs,
    needed_inputs,
    record,
    trace,
)
from amc.model.device import portable

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_BYTES = 2**31
"""Protobuf's limit on one message."""


def to_onnx(model: nn.Module, forward: Forward, batch: Batch, dynamic: bool = False) -> bytes:
    """The graph of `forward(model, batch)` in float32. Labels do not become inputs.

    It takes batches of just this size, or with `dynamic`, which needs two samples, of any size.
    """
    model = portable(model)
    names = needed_inputs(model, forward, batch) if dynamic else list(named_inputs(batch))
    program = trace(model, forward, batch, names if dynamic else ())
    return convert(program, names, dynamic).SerializeToString()


def convert(program: ExportedProgram, names: list[str], dynamic: bool) -> "ModelProto":
    """The graph of a program whose inputs have these names."""
    from onnx_ir.passes import common as passes  # ONNX takes a second to import

    if sum(tensor.nbytes for tensor in program.state_dict.values()) >= MAX_BYTES:
        raise AmcError("cannot export the model to ONNX: one file holds at most 2 GB")
    axes = [{0: "batch"} for _ in names] if dynamic else None
    program = _fold_norms(program, dynamic)
    with exporting("the model to ONNX"):
        # Given the graph as it is translated, ONNX Runtime folds no batch norm and no activation.
        converted = torch.onnx.export(program, dynamic_shapes=axes, optimize=True, verbose=False)
        assert converted is not None
        model = converted.model
        graph, spec = model.graph, program.call_spec.out_spec
        outputs = named_outputs(tree_unflatten([torch.empty(0)] * spec.num_leaves, spec), names)
        for value, name in zip([*graph.inputs, *graph.outputs], [*names, *outputs], strict=True):
            value.name = name
        passes.NameFixPass()(model)  # a value inside may have had one of those names
        passes.RemoveUnusedNodesPass()(model)
        for value in list(graph.inputs):
            if not value.uses() and not value.is_graph_output():
                graph.inputs.remove(value)
        passes.ClearMetadataAndDocStringPass()(model)  # stack traces, with their paths
        return converted.model_proto


def feed(session: InferenceSession | Iterable[str], batch: Batch) -> dict[str, np.ndarray]:
    """The inputs of a graph of `to_onnx`, given its session or the names of its inputs."""
    if isinstance(session, InferenceSession):
        session = [node.name for node in session.get_inputs()]
    tensors = named_inputs(batch)
    return {name: _array(tensors[name]) for name in session}


def _fold_norms(program: ExportedProgram, dynamic: bool) -> ExportedProgram:
    """Fold batch norms into convolutions. The converter would too, after translating each one.

    That takes longer than tracing again.
    """
    aten = torch.ops.aten
    if not program.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        return program
    with exporting("the model to ONNX"), torch.no_grad():
        module = program.module()
        graph = module.graph
        for norm in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
            conv, gamma, beta, mean, variance, training, _, eps, *_ = norm.args
            if conv.target is not aten.conv2d.default or len(conv.users) > 1 or training:
                continue
            x, weight, bias, *geometry = (*conv.args, None) if len(conv.args) == 2 else conv.args
            nodes = weight, bias, mean, variance, gamma, beta
            if any(node is not None and node.op != "get_attr" for node in nodes):
                continue
            read: list[Any] = [node and attrgetter(node.target)(module) for node in nodes]
            weight, bias, mean, variance, gamma, beta = read
            folded = fuse_conv_bn_weights(weight, bias, mean, variance, eps, gamma, beta)
            names = f"{norm.name}_weight", f"{norm.name}_bias"
            for name, parameter in zip(names, folded, strict=True):
                module.register_parameter(name, parameter)
            with graph.inserting_before(conv):
                conv.args = (x, *map(graph.get_attr, names), *geometry)
            norm.replace_all_uses_with(conv)
            graph.erase_node(norm)
        graph.eliminate_dead_code()
        module.delete_all_unused_submodules()
        module.recompile()
    return record(module, program.example_inputs[0], dynamic)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy(force=True)
