"""Recipes: the choices for one build, and the order in which they are tried."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from runner.options import Options

_ALWAYS = (
    "--iree-input-demote-f64-to-f32=false",  # IREE would otherwise compute a float64 model in float32.
    "--iree-torch-emit-async-entry-points=false",
)

Optimization = Literal[
    "matmul", "convolution", "attention", "normalization", "projections", "batch_norm", "epilogues", "winograd"
]
"""In the order that an ablation turns them on."""


@dataclass(frozen=True)
class Recipe:
    name: str
    own_kernels: bool = True
    """Without them the graph is only tidied, and every op is IREE's."""
    winograd: Literal["never", "where_faster", "always"] = "never"
    convolutions_as_products: bool = False
    """Whether depthwise convolutions too go through the matrix product."""
    compiler_flags: tuple[str, ...] = _ALWAYS
    decomposed: tuple[str, ...] = ()
    """The ops that IREE failed on in this model, which PyTorch's decompositions replace."""
    without: tuple[Optimization, ...] = ()

    def has(self, optimization: Optimization) -> bool:
        return optimization not in self.without

    def decomposing(self, op: str) -> Recipe:
        return replace(self, decomposed=(*self.decomposed, op))


@dataclass(frozen=True)
class Rejection:
    """Why a build stepped down from a recipe."""

    recipe: str
    reason: str
    timeout_s: float | None = None
    """The time limit, if that was the reason. A build with a longer one tries the recipe again."""


def ladder(options: Options) -> list[Recipe]:
    """Fastest first. A choice that the user forces holds on every rung."""
    fused = Recipe("fused", convolutions_as_products=options.enable_img2col_transform)
    if options.use_winograd:
        ours = [replace(fused, winograd="always")]
    elif options.enable_img2col_transform:
        ours = [fused]
    else:
        ours = [replace(fused, winograd="where_faster"), replace(fused, name="fused-direct")]
    plain = (*_ALWAYS, *_forced_convolution_flags(options))
    stock = Recipe("iree", False, "always" if options.use_winograd else "never", compiler_flags=plain)
    return [*ours, replace(stock, name="iree-tiled", compiler_flags=(*plain, "--iree-opt-data-tiling")), stock]


def stock() -> list[Recipe]:
    """IREE as a peer: each set of flags that is the fastest on some model, and last its defaults."""
    passes = (
        "iree-preprocessing-convert-conv-to-channels-last",
        "util.func(iree-linalg-ext-decompose-aggregated-ops{filter-ops=iree_linalg_ext.attention})",
    )
    prepared = (f"--iree-preprocessing-pass-pipeline=builtin.module({','.join(passes)})",)
    tiled = (*prepared, "--iree-opt-data-tiling", "--iree-opt-experimental-early-data-tiling")
    choices = (tiled, (*tiled, "--iree-global-opt-use-im2col-for-convs"), prepared, ())
    return [Recipe("iree", False, compiler_flags=(*_ALWAYS, *flags)) for flags in choices]


def _forced_convolution_flags(options: Options) -> list[str]:
    passes = []
    if options.enable_conv_transform or options.use_winograd:
        passes.append("iree-preprocessing-convert-conv-to-channels-last")
    if options.use_winograd:
        passes.append("util.func(iree-linalg-ext-convert-conv2d-to-winograd{replace-all-convs=true})")
    # The option takes one pipeline: a second use of it would replace the first.
    flags = [f"--iree-preprocessing-pass-pipeline=builtin.module({','.join(passes)})"] if passes else []
    return [*flags, "--iree-global-opt-use-im2col-for-convs"] if options.enable_img2col_transform else flags
