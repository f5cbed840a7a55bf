"""Builds a model from a class or a factory function in a Python file or an installed module."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.errors import RunnerError, UsageError, summarize
from runner.frontend.source import TorchSource

_imported_for_models: set[str] = set()


@dataclass(frozen=True)
class PythonSource(TorchSource):
    file: Path | None
    module: str | None
    class_name: str | None
    pretrained: str | None
    random_weights: bool
    is_live = False

    @property
    def name(self) -> str:
        return ":".join(filter(None, (str(self.file or self.module), self.class_name)))

    def load(self) -> Callable[..., Any]:
        import torch

        with _importable(self.file.absolute().parent if self.file else Path.cwd()):
            with _users_code(f"Importing {self.file or self.module}"):
                module = _import_file(self.file) if self.file else importlib.import_module(self.module or "")
            factory = self._find(module, torch.nn.Module)
            with _users_code(f"Building {self.name}"):
                model = self._build(factory)
        if not callable(model):
            raise UsageError(f"{self.name} gave a {type(model).__name__}.\nIt must give an nn.Module or a function.")
        result: Callable[..., Any] = model.eval() if isinstance(model, torch.nn.Module) else model
        return result

    def _find(self, module: ModuleType, base: type) -> Any:
        own = [
            name
            for name, item in vars(module).items()
            if inspect.isclass(item) and issubclass(item, base) and item.__module__ == module.__name__
        ]
        choices = f" It defines: {', '.join(own)}." if own else ""
        if self.class_name is None:
            if len(own) != 1:
                raise UsageError(f"Say which model in {self.name} to build, with --class-name.{choices}")
            return getattr(module, own[0])
        if not hasattr(module, self.class_name):
            nearest = difflib.get_close_matches(self.class_name, dir(module), n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else choices
            raise UsageError(f"{self.file or self.module} has no class or function {self.class_name!r}.{hint}")
        return getattr(module, self.class_name)

    def _build(self, factory: Any) -> Any:
        if self.pretrained and not hasattr(factory, "from_pretrained"):
            raise UsageError(f"{self.name} has no from_pretrained.\nLeave out --pretrained.")
        if self.pretrained and self.random_weights:
            return factory(factory.config_class.from_pretrained(self.pretrained))
        if self.pretrained:
            return factory.from_pretrained(self.pretrained)
        if not (inspect.isclass(factory) or inspect.isroutine(factory)):
            return factory
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise UsageError(
                f"{self.name} cannot be built without arguments: {error}.\n"
                "Name a function that builds it, or use --pretrained."
            ) from error
        return factory()


def _import_file(path: Path) -> ModuleType:
    """Imports a file under a unique module name, since the file may be called runner.py or torch.py."""
    name = f"tankrun_model_{hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path.absolute())
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """Lets a model import the modules beside it, freshly read from disk and not from Python's caches."""
    for name in _imported_for_models:
        sys.modules.pop(name, None)
    _imported_for_models.clear()
    importlib.invalidate_caches()
    before, skipped_bytecode = set(sys.modules), sys.dont_write_bytecode
    # Python validates cached bytecode by file size and time in whole seconds, which a quick edit may not change.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.dont_write_bytecode = skipped_bytecode
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # The model may import more inside forward().
        _imported_for_models.update(name for name in set(sys.modules) - before if _is_in(name, folder))


def _is_in(module: str, folder: Path) -> bool:
    file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    top = folder / module.partition(".")[0]
    return isinstance(file, str) and (Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top))


@contextlib.contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except RunnerError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{doing} failed: {summarize(error)}\nRun with --debug to see where.") from error
