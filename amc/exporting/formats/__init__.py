"""The export formats. Each is a `base.Format` in a file of its own, and a line of `FORMATS`.

A format is imported on first use, so that `amc --help` can list them without PyTorch.
"""

FORMATS = {
    "onnx": "amc.exporting.formats.onnx:Onnx",
    "pt2": "amc.exporting.formats.pt2:Pt2",
    "int8": "amc.exporting.formats.int8:Int8",
}
