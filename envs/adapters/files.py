"""`file.py:name`: import what the user points at on the command line."""

import difflib
import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from amc.errors import AmcError, users_code


def import_object(spec: str) -> Any:
    """The object called `name` in `file.py`, from "file.py:name"."""
    file, _, name = spec.rpartition(":")
    if not name or not file.endswith(".py"):
        raise AmcError(f"say what to use from the file, as in {spec.rstrip(':')}:MyModel")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise AmcError(f"no such file: {file}")
    with users_code(f"importing {file}"):
        module = _import(path)
    if not hasattr(module, name):
        public = [key for key in vars(module) if not key.startswith("_")]
        close = difflib.get_close_matches(name, public, n=1)
        raise AmcError(f"{file} has no {name!r}" + (f"; did you mean {close[0]}?" if close else ""))
    return getattr(module, name)


def _import(path: Path) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    # These stay on the path, as for a script: the file may import its siblings inside functions.
    for folder in map(str, (root, path.parent)):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    # The digest keeps a model.py from replacing another module of that name.
    unique = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    name = ".".join([*path.parent.relative_to(root).parts, unique])
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
