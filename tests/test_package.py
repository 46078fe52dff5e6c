"""The package's shape: which way imports run, what is shipped, and what `import amc` costs."""

import ast
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import amc

ROOT = Path(__file__).resolve().parent.parent
FILES = sorted(
    file
    for folder in ("amc", "envs", "agents")
    for file in (ROOT / folder).rglob("*.py")
    if file == file.resolve()
)
# A module may import its own entry and later ones.
ORDER = """
    __main__ train cli __init__ workflows result report search agents compression training pruning
    envs cost exporting storage model graph data settings progress parallel errors
""".split()  # noqa: SIM905
LEARNING_LIBRARIES = {"gymnasium", "stable_baselines3"}


def parts(file):
    relative = file.relative_to(ROOT).with_suffix("").parts
    return relative if relative[0] == "amc" else ("amc", *relative)


def depth(names):
    """Of a dotted name within amc. A module that `ORDER` lacks fails here."""
    return ORDER.index(names[1])


def imports(node):
    """Every dotted name that is imported, within functions and for annotations too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_imports_run_one_way():
    wrong = []
    for file in FILES:
        own = depth(parts(file))
        for name in imports(ast.parse(file.read_text(encoding="utf-8"))):
            top, *_ = names = name.split(".")
            if (
                (top == "amc" and depth(names) < own)
                or (
                    top == "amc"
                    and ORDER[own] == "agents"
                    and names[1] not in ("agents", "parallel")
                )
                or (top in LEARNING_LIBRARIES and own > ORDER.index("envs"))
                or top in ("envs", "agents")
            ):
                wrong.append(f"{file.relative_to(ROOT)} imports {name}")
    assert not wrong


def test_every_package_is_shipped():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(config["tool"]["setuptools"]["packages"]) == {".".join(parts(f)[:-1]) for f in FILES}


def test_help_needs_no_pytorch_and_the_env_is_registered():
    code = """
import contextlib, sys, gymnasium, amc.cli
with contextlib.suppress(SystemExit):
    amc.cli.main(["train", "--help"])
assert "torch" not in sys.modules and "amc/ChannelPruning-v0" in gymnasium.registry
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--flops" in done.stdout and "None" not in done.stdout


@pytest.mark.parametrize(
    "start", ["import amc", "runpy.run_path('amc/cost/latency/time_probes.py')"]
)
def test_onnx_runtimes_telemetry_is_off_before_it_is_imported(start):
    code = f"""
import os, runpy, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(watch)
{start}
import onnxruntime
"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env).strip() == b"1"


@pytest.mark.parametrize("name", amc.__all__)
def test_public_names_resolve(name):
    assert getattr(amc, name).__name__ == name
    assert name in dir(amc)
