"""Makes the keys under which a build's results are stored. Each key holds everything that went into what it names.

key       is made of                                                 and names
source    a model's name or files, if they settle what it is         a model key
model     a program, weights, an example and the tolerances          an artifact for each target
program   a graph, a signature, the options and tankrun's own code   a vmfb for each target and recipe
weights   a program, a recipe and the original weights               the packed weights
name      a name in the catalogue                                    model keys, and a portable key
portable  a graph, a signature, weights and an example               MLIR for any target
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.codegen.iree_compile import is_dump
from runner.core import fingerprints, toolchain
from runner.core.interface.arrays import Array, as_bytes, is_tensor, to_numpy
from runner.core.interface.signature import Signature, TensorSpec
from runner.core.options.table import FLAGS, Options
from runner.core.recipes import Recipe
from runner.frontend.arguments import Arguments
from tank.documents import plain
from tank.manifest import Key, digest_of_json
from tank.store import Store


@dataclass(frozen=True)
class BuildKeys:
    program: Key
    weights_digest: str
    model: Key


def source_key(identity: dict[str, Any], options: Options, store: Store) -> Key:
    inputs = {
        "file": store.hash(Path(options.inputs)).sha256 if options.inputs else None,
        "shapes": plain(options.input_shape),
        "batch": options.batch_size,
        "seed": options.seed,
    }
    inputs |= {"ranges": store.hash(Path(options.quant_file)).sha256} if options.quant_file else {}
    return Key("source", {"model": identity, "inputs": inputs, "bounds": _bounds(options), **_request(options, store)})


def call_of(arguments: Arguments) -> dict[str, Any] | None:
    """Describes an example of plain tensors and its dynamic axes, for a source key. It returns None for any other."""
    tensors: dict[int | str, Any] = dict([*enumerate(arguments.args), *arguments.kwargs.items()])
    if not all(map(is_tensor, tensors.values())):
        return None
    try:
        axes = json.dumps(arguments.dynamic_shapes)
    except TypeError:  # It holds a `Dim`.
        return None
    if not tensors and arguments.dynamic_shapes is None:
        return {}
    specs = [str(TensorSpec.of(str(name), tensor)) for name, tensor in tensors.items()]
    values = digest_of_arrays(np.ascontiguousarray(to_numpy(tensor)) for tensor in tensors.values())
    return {"call": [*specs, axes, values]}


def program_key(graph: str, signature: Signature, options: Options, store: Store) -> Key:
    parts = {"graph": graph, "signature": digest_of_json(signature), "torch": toolchain.version("torch")}
    parts |= {"triton": toolchain.version("triton")} if options.backend == "cuda" else {}
    return Key("program", parts | _request(options, store))


def weights_key(program: Key, recipe: Recipe, weights: str) -> Key:
    return Key("weights", {"program": program.digest, "recipe": plain(recipe), "weights": weights})


def model_key(program: Key, weights: str, example: str, options: Options) -> Key:
    return Key("model", {**program.parts, "weights": weights, "example": example, "bounds": _bounds(options)})


def portable_key(model: Key) -> Key:
    return Key("portable", {part: model.parts[part] for part in ("graph", "signature", "weights", "example")})


def digest_of_arrays(arrays: Iterable[Array]) -> str:
    """Hashes only the arrays' bytes, since the graph and the signature hold their shapes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(as_bytes(array).data)
    return digest.hexdigest()


def keyed_options(options: Options) -> dict[str, Any]:
    settings: dict[str, Any] = plain({name: getattr(options, name) for name, flag in FLAGS.items() if flag.keyed})
    return settings | {"device": options.backend}


def _request(options: Options, store: Store) -> dict[str, Any]:
    pairs = (flag.partition("=")[::2] for flag in options.additional_compile_args)
    files = {path: store.hash(Path(path)).sha256 for name, path in pairs if os.path.isfile(path) and not is_dump(name)}
    return {
        "options": keyed_options(options),
        "files": files,
        "iree": toolchain.iree_version(),
        "generators": fingerprints.of_builder(),
    }


def _bounds(options: Options) -> dict[str, Any]:
    return {"verify": options.verify, "rtol": options.rtol, "atol": options.atol}
