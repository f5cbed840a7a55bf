"""Loads a transformers or timm model by its Hugging Face hub id or from a local folder."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.core import toolchain
from runner.errors import UsageError, import_extra, summarize, warn
from runner.frontend.source import TorchSource
from tank.store import Store

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class HubSource(TorchSource):
    name: str
    class_name: str | None
    """This transformers class is built. The default is the architecture that the checkpoint names."""
    random_weights: bool
    offline: bool
    runs_own_code: bool = False
    configuration: Mapping[str, Any] | None = None
    """With random weights, the model is built from these settings instead of the hub's config.json."""
    is_live = False

    def identity(self, store: Store) -> dict[str, Any] | None:
        """Identifies a hub model by the commit last downloaded, without asking the hub for a newer one."""
        if self.runs_own_code:
            return None  # Python code can import or read anything.
        content: object
        try:
            if self.configuration:
                content = dict(self.configuration)
            elif (folder := Path(self.name)).is_dir():
                content = {path.name: store.hash(path).sha256 for path in folder.iterdir() if self._is_read(path)}
            elif not (content := downloaded_commit(self.name)):
                return None
        except OSError:
            return None
        versions = {name: toolchain.version(name) for name in ("torch", "transformers", "timm")}
        return {"content": content, "class": self.class_name, "random_weights": self.random_weights, **versions}

    def load(self) -> Callable[..., Any]:
        with self._explained():
            if not self.configuration and _is_timm(configuration := self._file("config.json")):
                return self._load_timm(configuration.parent)
        transformers = import_extra("transformers", "hub", f"Loading {self.name}")
        options = {"local_files_only": self.offline, "trust_remote_code": self.runs_own_code}
        with self._explained(), quiet(transformers):
            if self.configuration:
                config = transformers.AutoConfig.for_model(**self.configuration)
            else:
                config = transformers.AutoConfig.from_pretrained(self.name, **options)
            cls = self._model_class(transformers, config)
            if hasattr(config, "use_cache"):
                config.use_cache = False
            if self.random_weights and hasattr(cls, "from_config"):
                model = cls.from_config(config, trust_remote_code=self.runs_own_code)
            elif self.random_weights:
                model = cls(config)
            else:
                model, report = cls.from_pretrained(self.name, config=config, output_loading_info=True, **options)
                if missing := sorted(report["missing_keys"]):
                    warn(f"The checkpoint lacks {len(missing)} weights, such as {missing[0]}, which are left random.")
        result: Callable[..., Any] = model.eval()
        return result

    def _load_timm(self, folder: Path) -> Callable[..., Any]:
        """Builds the model whose config.json is in the folder. timm sees only local files, so --offline holds."""
        timm = import_extra("timm", "timm", f"Loading {self.name}")
        model = timm.create_model(f"local-dir:{folder}", pretrained=False)
        if not self.random_weights:
            if not os.path.isfile(weights := self._file("model.safetensors")):
                raise UsageError(
                    f"{self.name} has no model.safetensors.\nConvert its weights, or use --random-weights."
                )
            timm.models.load_checkpoint(model, str(weights))
        result: Callable[..., Any] = model.eval()
        return result

    def _file(self, name: str) -> Path:
        if os.path.isdir(self.name):
            return Path(self.name, name)
        hub = import_extra("huggingface_hub", "hub", f"Loading {self.name}")
        return Path(hub.hf_hub_download(self.name, name, local_files_only=self.offline))

    def _is_read(self, path: Path) -> bool:
        suffixes = (".json",) if self.random_weights else (".json", ".safetensors", ".bin")
        return path.suffix in suffixes and path.is_file()

    def _model_class(self, transformers: Any, config: Any) -> Any:
        if self.class_name is None:
            declared = (getattr(transformers, name, None) for name in config.architectures or ())
            own = getattr(config, "auto_map", {}) if self.runs_own_code else {}
            loaders = [name for name, target in own.items() if target.endswith(tuple(config.architectures or ()))]
            if loaders:
                return getattr(transformers, loaders[0])
            return next(filter(None, declared), transformers.AutoModel)
        if not hasattr(transformers, self.class_name):
            nearest = difflib.get_close_matches(self.class_name, dir(transformers), n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise UsageError(f"transformers has no class {self.class_name!r}.{hint}")
        return getattr(transformers, self.class_name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise UsageError(
                    f"{self.name} needs the custom code that comes with it, which is not run unasked.\n"
                    "If you trust it, add --trust_remote_code."
                ) from error
            if "does not recognize this architecture" in str(error):
                remedy = "A newer transformers may have it."
            elif isinstance(error, ImportError | MemoryError | RuntimeError | TypeError | AttributeError):
                remedy = ""  # The files were found, and the fault is in building the model from them.
            elif os.path.isdir(self.name):
                remedy = "The folder must hold a config.json and weights, as save_pretrained writes them."
            elif self.offline:
                remedy = "It must have been downloaded before: run once without --offline."
            else:
                remedy = "Check the spelling of the hub id or folder, the network, and HF_TOKEN for a private model."
            raise UsageError(f"Cannot load the model {self.name!r}: {summarize(error)}\n{remedy}".strip()) from error


def downloaded_commit(name: str) -> str | None:
    """Returns the commit of a hub model that was last downloaded, or None if it never was."""
    try:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "refs", "main").read_text().strip()
    except (OSError, ImportError, ValueError):
        return None


def has_file(name: str, file: str, offline: bool) -> bool:
    """Tells whether a folder or a hub model has the file. The hub is asked only if the cache does not know."""
    if os.path.isdir(name) or not HUB_ID.fullmatch(name):
        return os.path.isfile(os.path.join(name, file))
    hub = import_extra("huggingface_hub", "hub", f"Loading {name}")
    with contextlib.suppress(Exception):  # Loading the model will say what is wrong.
        cached = hub.try_to_load_from_cache(name, file)
        return isinstance(cached or hub.hf_hub_download(name, file, local_files_only=offline), str)
    return False


def _is_timm(configuration: Path) -> bool:
    """Returns whether a config.json is timm's. The model's name cannot tell, since anyone may publish one."""
    fields = json.loads(configuration.read_bytes())
    return "architecture" in fields and "model_type" not in fields


@contextlib.contextmanager
def quiet(library: Any) -> Iterator[None]:
    """Hides the library's load report, where only missing weights matter, and its progress bars if not on a tty."""
    logging = library.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
