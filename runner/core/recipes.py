"""Defines recipes, which are the settings for one attempt at a build, and the order in which a build tries them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from runner.core import toolchain
from runner.core.options.table import Options
from runner.core.schedules import KernelConfig, SiteConfig, site_of
from runner.core.targets.cpu import CpuTarget
from runner.core.targets.target import Target

_BASE_FLAGS = (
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
_DECOMPOSE_ATTENTION = "util.func(iree-linalg-ext-decompose-aggregated-ops{filter-ops=iree_linalg_ext.attention})"
# IREE 3.14 shares a reduction among a warp's threads on cuda. It fails to compile many, such as a masked mean over a
# dynamic length. It also treats a strided 1x1 convolution as one, and gets it wrong (ResNet-50 in the PTX emulator):
# each thread fills only its part of a private buffer, and then sums all of it. This flag gives each result one thread.
_SERIAL_REDUCTIONS = "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"
_WORKAROUNDS = {"failed to distribute": _SERIAL_REDUCTIONS}
# If a float16 GEMM's result is transposed, as a channels-first convolution's is, IREE does not transpose each thread's
# 2x2 accumulators from the tensor cores. Half land in the wrong place, as ResNet-50 shows in the PTX emulator.
_NO_TENSOR_CORES = tuple(
    f"--iree-codegen-llvmgpu-use-{name}=false" for name in ("tile-and-fuse-matmul", "vector-distribution")
)
_COMMON_FLAG_SETS = {"no-fusion": _NO_OPTIONAL_FUSION, "usual": (), "O3": (_O3,)}
EXTRA_FLAGS: Mapping[str, Mapping[str, tuple[str, ...]]] = {
    "cpu": _COMMON_FLAG_SETS | {"data-tiling": ("--iree-opt-data-tiling",)},
    "cuda": _COMMON_FLAG_SETS,
    "vulkan": _COMMON_FLAG_SETS,
}
"""The tuner may add one of these sets to a recipe's compiler flags. A tuning record stores only the set's name."""

Optimization = Literal[
    "matmul",
    "convolution",
    "attention",
    "normalization",
    "projections",
    "rotary",
    "recurrence",
    "batch_norm",
    "epilogues",
    "elementwise",
    "winograd",
    "padding",
]
"""The optimisations are listed in the order in which --ablate turns them on."""


@dataclass(frozen=True)
class Recipe:
    name: str
    own_kernels: bool = True
    """If this is False, the graph is only cleaned up, and IREE generates the code for every op."""
    winograd: Literal["never", "where_faster", "always"] = "never"
    winograd_block: int | None = None
    """With None, the cost model chooses the size of Winograd's output tile."""
    convolutions_as_products: bool = False
    """If this is set, depthwise convolutions also run as GEMMs."""
    compiler_flags: tuple[str, ...] = _BASE_FLAGS
    decomposed: tuple[str, ...] = ()
    """IREE failed on these ops in this model, so PyTorch's decompositions replace them."""
    without: tuple[Optimization, ...] = ()
    pads_first: bool = True
    """If this is set, a separate dispatch pads each image, so that its convolution needs no bounds checks."""
    tensor_cores: Literal["never", "16-bit", "tf32"] = "never"
    """With "16-bit", GEMMs round their operands to a 16-bit --dtype. With "tf32", float32 ones are rounded too."""
    needs: str | None = None
    """The recipe needs this package, which is not always installed."""
    tuning: tuple[SiteConfig, ...] = ()
    """These configs come from tuning records, and differ from the defaults."""
    steering: tuple[tuple[str, str], ...] = ()
    """These tuned configs override tile sizes in IREE's own dispatches. See `codegen.tile_overrides`."""
    long_sums: Literal["serial", "blocks", "float64", "kernels"] = "serial"
    """This says how long sums outside the fused ops accumulate. "serial" is IREE's way. See `graph.passes.sums`."""
    has_bfloat16_dot: bool = False
    """If this is set, a CPU build in bfloat16 multiplies in that type. Otherwise only its weights have it."""
    limits_pairs: bool = False
    """If this is set, int8 weights are rounded so that `pmaddubsw` cannot saturate. See `graph.ops.integer`."""

    def has(self, optimization: Optimization) -> bool:
        return optimization not in self.without

    @property
    def has_integer_kernels(self) -> bool:
        return self.long_sums == "kernels" and self.has("matmul") and self.has("convolution")

    def config_for(self, op: str) -> KernelConfig:
        return next((tuned.choice for tuned in self.tuning if tuned.site == site_of(op)), ())

    def gemm_dtype(self, dtype: str) -> str:
        """Returns the dtype that our GEMMs round their operands to, in a build of the given precision."""
        if self.tensor_cores != "never" and dtype in ("float16", "bfloat16"):
            return dtype
        if self.has_bfloat16_dot and dtype == "bfloat16":
            return dtype
        return "tf32" if self.tensor_cores == "tf32" else "float32"

    def why_unavailable(self) -> str | None:
        is_missing = self.needs and not toolchain.version(self.needs)
        return f"it needs {self.needs}, which `pip install {self.needs}` brings" if is_missing else None

    def decomposing(self, op: str) -> Recipe:
        return replace(self, decomposed=(*self.decomposed, op))

    def with_workarounds(self, failure: str) -> Recipe:
        """Adds the compiler flags that are known to avoid the given failure. They cost speed."""
        flags = (flag for text, flag in _WORKAROUNDS.items() if text in failure and flag not in self.compiler_flags)
        return replace(self, compiler_flags=(*self.compiler_flags, *flags))

    def comes_from(self, base: Recipe) -> bool:
        """Returns whether this recipe is `base`, apart from any decompositions and workaround flags."""
        workarounds = set(_WORKAROUNDS.values()) - set(base.compiler_flags)
        flags = tuple(flag for flag in self.compiler_flags if flag not in workarounds)
        return replace(self, decomposed=(), compiler_flags=flags) == base


@dataclass(frozen=True)
class Rejection:
    """Records why a build gave up on a recipe and fell back to the next."""

    recipe: str
    reason: str
    timeout_s: float | None = None
    """If the recipe timed out, this was the limit. A build with a longer one tries the recipe again."""
    missing: str | None = None
    """If the recipe needs a package that was not installed, this is its name."""


def fallback_order(options: Options, target: Target | None = None) -> list[Recipe]:
    """Returns the recipes to try, fastest first. A choice that the user forces applies to all of them."""
    recipes = [_with_accurate_sums(recipe, options.backend) for recipe in _recipes_for(options)]
    if not isinstance(target, CpuTarget):
        return recipes
    unit = target.vector_unit
    limits_pairs = options.dtype == "int8" and unit.integer_dot == "pmaddubsw"
    return [
        replace(recipe, has_bfloat16_dot=unit.has_bfloat16_dot, limits_pairs=limits_pairs)
        if recipe.own_kernels
        else recipe
        for recipe in recipes
    ]


def _with_accurate_sums(recipe: Recipe, backend: str) -> Recipe:
    """Chooses how long sums accumulate. A Vulkan device may lack float64, and only the CPU has our sum kernels."""
    if backend == "vulkan":
        return replace(recipe, long_sums="blocks")
    return replace(recipe, long_sums="kernels" if backend == "cpu" and recipe.own_kernels else "float64")


def _recipes_for(options: Options) -> list[Recipe]:
    fused = Recipe("fused", convolutions_as_products=options.enable_img2col_transform, without=_disabled(options))
    base_flags = (*_BASE_FLAGS, *_NO_OPTIONAL_FUSION) if options.disable_graph_fusion else _BASE_FLAGS
    if options.backend != "cpu":
        return _gpu_recipes(fused, base_flags, options)
    passes = [] if fused.has("attention") else [_DECOMPOSE_ATTENTION]
    plain = (*base_flags, *_forced_convolution_flags(options, *passes))
    fused = replace(
        fused, compiler_flags=(*base_flags, *_preprocessing(*passes)) if fused.has("convolution") else plain
    )
    if options.use_winograd or options.wg_level > 1:
        ours = [replace(fused, winograd="always", winograd_block={2: 2, 3: 4}.get(options.wg_level))]
    elif options.enable_img2col_transform or not options.wg_level:
        ours = [fused]
    else:
        ours = [replace(fused, winograd="where_faster"), replace(fused, name="fused-direct")]
    if options.dtype in ("int16", "int8", "int4"):  # IREE has no code for these. Winograd serves the other layers.
        return ours
    stock = Recipe("iree", False, "always" if options.use_winograd else "never", compiler_flags=plain)
    return [*ours, replace(stock, name="iree-tiled", compiler_flags=(*plain, "--iree-opt-data-tiling")), stock]


def stock(backend: str) -> list[Recipe]:
    """Returns the recipes for benchmarking plain IREE: each flag set that wins on some model, then its defaults."""
    if backend == "cpu":
        prepared = _preprocessing(_CHANNELS_LAST, _DECOMPOSE_ATTENTION)
        tiled = (*prepared, "--iree-opt-data-tiling", "--iree-opt-experimental-early-data-tiling")
        choices = [tiled, (*tiled, _IM2COL), prepared, ()]
    else:
        plain = _preprocessing(_DECOMPOSE_ATTENTION)
        choices = [(*plain, _O3, _IM2COL), (*plain, _O3), plain, ()]
    return [Recipe("iree", False, compiler_flags=(*_BASE_FLAGS, *flags)) for flags in choices]


def _disabled(options: Options) -> tuple[Optimization, ...]:
    is_unfused = options.disable_graph_fusion
    switches: dict[Optimization, bool] = {
        "convolution": options.disable_channels_last,
        "attention": options.disable_fa3 or is_unfused,
        "projections": options.disable_fused_projections or is_unfused,
        "rotary": is_unfused or options.backend != "cpu",
        "recurrence": options.backend != "cpu",
        "batch_norm": is_unfused,
        "epilogues": is_unfused,
        "elementwise": is_unfused or options.backend == "vulkan",
        "padding": options.skip_padding is False or options.backend != "cpu",
    }
    return tuple(name for name, is_off in switches.items() if is_off)


def _gpu_recipes(fused: Recipe, base_flags: tuple[str, ...], options: Options) -> list[Recipe]:
    """Returns the recipes for a GPU. IREE's Vulkan back end has no attention op, so attention is decomposed.

    IREE's direct convolutions come last, because on Vulkan they get ResNet-50 wrong on an H100. The cause is not known:
    the same SPIR-V is right on llvmpipe, and has its barriers. `scripts/test-gpu stock-vulkan` investigates it.
    """
    flags = (*base_flags, *_preprocessing(*[_CHANNELS_LAST] * options.enable_conv_transform, _DECOMPOSE_ATTENTION))
    fused = replace(fused, pads_first=False, compiler_flags=flags)
    direct = (_IM2COL,) * options.enable_img2col_transform
    if options.backend == "cuda":
        # Our constants are already folded. One that IREE computed at load time would rule out replay as a CUDA graph.
        fused = replace(fused, compiler_flags=(*flags, "--iree-opt-const-expr-hoisting=false"))
        fused = replace(fused, tensor_cores="tf32" if options.enable_tf32 else "16-bit", needs="triton")
        flags, direct = (*flags, *_NO_TENSOR_CORES), (*direct, _SERIAL_REDUCTIONS)
    if options.dtype in ("float8", "int8"):
        return [fused]
    im2col = Recipe("iree-im2col", False, compiler_flags=(*flags, _O3, _IM2COL))
    return [fused, im2col, Recipe("iree", False, compiler_flags=(*flags, *direct))]


def _forced_convolution_flags(options: Options, *other_passes: str) -> tuple[str, ...]:
    passes = [_CHANNELS_LAST] * (options.enable_conv_transform or options.use_winograd)
    flags = _preprocessing(*passes, *[_WINOGRAD] * options.use_winograd, *other_passes)
    return (*flags, _IM2COL) if options.enable_img2col_transform else flags


def _preprocessing(*passes: str) -> tuple[str, ...]:
    """Returns the flag that runs these passes. They share one flag, since a second would replace the first."""
    return (f"--iree-preprocessing-pass-pipeline=builtin.module({','.join(passes)})",) if passes else ()
