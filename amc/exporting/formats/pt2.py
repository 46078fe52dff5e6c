"""A `torch.export` program."""

import zipfile
from pathlib import Path

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from amc.exporting.formats.base import Format, Runner, Source
from amc.exporting.onnx_graph import feed
from amc.exporting.program import exporting


class Pt2(Format):
    file = "model.pt2"

    def write(self, source: Source, path: Path) -> None:
        """The example, which would be a pickle, and the nodes' stack traces are left out."""
        program = source.program
        example, program.example_inputs = program.example_inputs, None
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                for key in ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node"):
                    node.meta.pop(key, None)
        with exporting(path.name):
            torch.export.save(program, path, extra_files=source.metadata)
        program.example_inputs = example

    def open(self, source: Source, path: Path) -> Runner:
        module, names = torch.export.load(path).module(), source.input_names
        return lambda batch: tree_leaves(module(*map(torch.tensor, feed(names, batch).values())))

    def read_metadata(self, path: Path) -> dict[str, str]:
        try:
            with zipfile.ZipFile(path) as archive:
                return {
                    key: archive.read(name).decode(errors="replace")
                    for name in archive.namelist()
                    if (key := name.partition("/extra/")[2]).startswith("amc.")
                }
        except zipfile.BadZipFile:
            return {}
