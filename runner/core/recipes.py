"""Recipes: the choices for one build, and the order in which they are tried."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from runner.core import toolchain
from runner.core.options.table import Options
from runner.core.schedules import KernelConfig, SiteConfig, site_of

_ALWAYS = (
    "--iree-input-demote-f64-to-f32=false",  # IREE would otherwise compute a float64 model in float32.
    "--iree-torch-emit-async-entry-points=false",
)
_O3, _IM2COL = "--iree-opt-level=O3", "--iree-global-opt-use-im2col-for-convs"
_NO_OPTIONAL_FUSION = tuple(
    f"--iree-dispatch-creation-{name}=false"
    for name in ("enable-aggressive-fusion", "fuse-multi-use", "element-wise-fuse-multi-reduction")
)
_CHANNELS_LAST = "iree-preprocessing-convert-conv-to-channels-last"
_WINOGRAD = "util.func(iree-linalg-ext-convert-conv2d-to-winograd{replace-all-convs=true})"
_PLAIN_ATTENTION = "util.func(iree-linalg-ext-decompose-aggregated-ops{filter-ops=iree_linalg_ext.attention})"
# IREE's cuda code shares a reduction among threads. It fails to on many, and is wrong on a strided 1x1 convolution.
_SERIAL_REDUCTIONS = "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"
_REMEDIES = {"failed to distribute": _SERIAL_REDUCTIONS}
# On tensor cores, it misplaces half of the sums of a float16 product whose result is transposed, as a convolution's is.
_NO_TENSOR_CORES = tuple(
    f"--iree-codegen-llvmgpu-use-{name}=false" for name in ("tile-and-fuse-matmul", "vector-distribution")
)
_ON_ANY = {"no-fusion": _NO_OPTIONAL_FUSION, "usual": (), "O3": (_O3,)}
EXTRA_FLAGS: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "cpu": _ON_ANY | {"data-tiling": ("--iree-opt-data-tiling",)},
    "cuda": _ON_ANY,
    "vulkan": _ON_ANY,
}
"""What the tuner may add to a recipe's flags. A record holds only the name."""

Optimization = Literal[
    "matmul",
    "convolution",
    "attention",
    "normalization",
    "projections",
    "rotary",
    "batch_norm",
    "epilogues",
    "winograd",
]
"""In the order that an ablation turns them on."""


@dataclass(frozen=True)
class Recipe:
    name: str
    own_kernels: bool = True
    """Without them the graph is only tidied, and every op is IREE's."""
    winograd: Literal["never", "where_faster", "always"] = "never"
    winograd_block: int | None = None
    """None leaves it to the cost model."""
    convolutions_as_products: bool = False
    """Whether depthwise convolutions too go through the matrix product."""
    compiler_flags: tuple[str, ...] = _ALWAYS
    decomposed: tuple[str, ...] = ()
    """The ops that IREE failed on in this model, which PyTorch's decompositions replace."""
    without: tuple[Optimization, ...] = ()
    pads_first: bool = True
    """Whether an image is padded before its convolution, which then needs no bounds checks. It costs a dispatch."""
    tensor_cores: Literal["never", "16-bit", "tf32"] = "never"
    """When products round their operands: to a 16-bit --dtype, and with "tf32" in float32 too."""
    needs: str | None = None
    """A package that is not always installed."""
    tuning: tuple[SiteConfig, ...] = ()
    """The choices of tuning records, where they are not the defaults."""
    steering: tuple[tuple[str, str], ...] = ()
    """Those of them that are for IREE's own dispatches. See `codegen.tile_overrides`."""
    long_sums: Literal["serial", "blocks", "float64", "kernels"] = "serial"
    """How long sums are taken, outside the fused ops. IREE's own way is "serial". See `graph.passes.sums`."""

    def has(self, optimization: Optimization) -> bool:
        return optimization not in self.without

    def choice_for(self, op: str) -> KernelConfig:
        return next((tuned.choice for tuned in self.tuning if tuned.site == site_of(op)), ())

    def gemm_dtype(self, dtype: str) -> str:
        """What our matrix products round their operands to, in a build of that precision."""
        if self.tensor_cores != "never" and dtype in ("float16", "bfloat16"):
            return dtype
        return "tf32" if self.tensor_cores == "tf32" else "float32"

    def why_unavailable(self) -> str | None:
        is_missing = self.needs and not toolchain.version(self.needs)
        return f"it needs {self.needs}, which `pip install {self.needs}` brings" if is_missing else None

    def decomposing(self, op: str) -> Recipe:
        return replace(self, decomposed=(*self.decomposed, op))

    def with_workarounds(self, failure: str) -> Recipe:
        """With the flags that are known to get round that failure of the compiler. They cost speed."""
        flags = (flag for sign, flag in _REMEDIES.items() if sign in failure and flag not in self.compiler_flags)
        return replace(self, compiler_flags=(*self.compiler_flags, *flags))

    def comes_from(self, rung: Recipe) -> bool:
        """Whether it is that rung of the ladder, with any ways round failures."""
        flags = tuple(
            flag for flag in self.compiler_flags if flag in rung.compiler_flags or flag not in _REMEDIES.values()
        )
        return replace(self, decomposed=(), compiler_flags=flags) == rung


@dataclass(frozen=True)
class Rejection:
    """Why a build stepped down from a recipe."""

    recipe: str
    reason: str
    timeout_s: float | None = None
    """The time limit, if that was the reason. A build with a longer one tries the recipe again."""
    missing: str | None = None
    """The package that it needs, if that was the reason."""


def fallback_order(options: Options) -> list[Recipe]:
    """Fastest first. A choice that the user forces holds on every rung."""
    return [_with_accurate_sums(recipe, options.backend) for recipe in _recipes_for(options)]


def _with_accurate_sums(recipe: Recipe, backend: str) -> Recipe:
    """A Vulkan device may lack float64, and only the CPU has kernels of ours for plain sums."""
    if backend == "vulkan":
        return replace(recipe, long_sums="blocks")
    return replace(recipe, long_sums="kernels" if backend == "cpu" and recipe.own_kernels else "float64")


def _recipes_for(options: Options) -> list[Recipe]:
    fused = Recipe("fused", convolutions_as_products=options.enable_img2col_transform, without=_disabled(options))
    always = (*_ALWAYS, *_NO_OPTIONAL_FUSION) if options.disable_graph_fusion else _ALWAYS
    if options.backend != "cpu":
        return _gpu_recipes(fused, always, options)
    passes = [] if fused.has("attention") else [_PLAIN_ATTENTION]
    plain = (*always, *_forced_convolution_flags(options, *passes))
    fused = replace(fused, compiler_flags=(*always, *_preprocessing(*passes)) if fused.has("convolution") else plain)
    if options.dtype == "int8":
        return [fused]
    if options.use_winograd or options.wg_level > 1:
        ours = [replace(fused, winograd="always", winograd_block={2: 2, 3: 4}.get(options.wg_level))]
    elif options.enable_img2col_transform or not options.wg_level:
        ours = [fused]
    else:
        ours = [replace(fused, winograd="where_faster"), replace(fused, name="fused-direct")]
    stock = Recipe("iree", False, "always" if options.use_winograd else "never", compiler_flags=plain)
    return [*ours, replace(stock, name="iree-tiled", compiler_flags=(*plain, "--iree-opt-data-tiling")), stock]


def stock(backend: str) -> list[Recipe]:
    """IREE as a peer: each set of flags that is the fastest on some model, and last its defaults."""
    if backend == "cpu":
        prepared = _preprocessing(_CHANNELS_LAST, _PLAIN_ATTENTION)
        tiled = (*prepared, "--iree-opt-data-tiling", "--iree-opt-experimental-early-data-tiling")
        choices = [tiled, (*tiled, _IM2COL), prepared, ()]
    else:
        plain = _preprocessing(_PLAIN_ATTENTION)
        choices = [(*plain, _O3, _IM2COL), (*plain, _O3), plain, ()]
    return [Recipe("iree", False, compiler_flags=(*_ALWAYS, *flags)) for flags in choices]


def _disabled(options: Options) -> tuple[Optimization, ...]:
    is_unfused = options.disable_graph_fusion
    switches: dict[Optimization, bool] = {
        "convolution": options.disable_channels_last,
        "attention": options.disable_fa3 or is_unfused,
        "projections": options.disable_fused_projections or is_unfused,
        "rotary": is_unfused or options.backend != "cpu",
        "batch_norm": is_unfused,
        "epilogues": is_unfused,
    }
    return tuple(name for name, is_off in switches.items() if is_off)


def _gpu_recipes(fused: Recipe, always: tuple[str, ...], options: Options) -> list[Recipe]:
    """IREE's direct convolutions come last: on Vulkan they are wrong on an H100. There it has no attention either."""
    flags = (*always, *_preprocessing(*[_CHANNELS_LAST] * options.enable_conv_transform, _PLAIN_ATTENTION))
    fused = replace(fused, pads_first=False, compiler_flags=flags)
    direct = (_IM2COL,) * options.enable_img2col_transform
    if options.backend == "cuda":
        # Our constants are folded already. One that IREE computes on loading would keep the program from being played.
        fused = replace(fused, compiler_flags=(*flags, "--iree-opt-const-expr-hoisting=false"))
        fused = replace(fused, tensor_cores="tf32" if options.enable_tf32 else "16-bit", needs="triton")
        flags, direct = (*flags, *_NO_TENSOR_CORES), (*direct, _SERIAL_REDUCTIONS)
    if options.dtype == "float8":
        return [fused]
    as_products = Recipe("iree-im2col", False, compiler_flags=(*flags, _O3, _IM2COL))
    return [fused, as_products, Recipe("iree", False, compiler_flags=(*flags, *direct))]


def _forced_convolution_flags(options: Options, *other_passes: str) -> tuple[str, ...]:
    passes = [_CHANNELS_LAST] * (options.enable_conv_transform or options.use_winograd)
    flags = _preprocessing(*passes, *[_WINOGRAD] * options.use_winograd, *other_passes)
    return (*flags, _IM2COL) if options.enable_img2col_transform else flags


def _preprocessing(*passes: str) -> tuple[str, ...]:
    """The option takes one pipeline: a second use of it would replace the first."""
    return (f"--iree-preprocessing-pass-pipeline=builtin.module({','.join(passes)})",) if passes else ()
