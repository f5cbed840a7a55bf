"""The flag table. Each field of `Options` is one setting, and the only place where its flag is declared."""

from __future__ import annotations

from dataclasses import dataclass

from runner.core.options import parsers
from runner.core.options.parsers import InputShape
from tank.flags import boolean, flag, flags_of, integer, number, shell_words, text
from tank.options import TankOptions

MODEL, BUILD, VERIFY, RUN, OUTPUT = "model", "build", "verification", "running", "output"
TIMING, BENCH, TRACE, RECORDS, CLUSTER, GENERATE = "timing", "benchmark", "tracing", "tuning", "cluster", "generating"

EIGHT_BIT = ("int8", "float8")


@dataclass(frozen=True, kw_only=True)
class Options(TankOptions):
    """Every setting, checked. Below the public API, a setting travels only in one of these."""

    given: frozenset[str] = frozenset()
    """The settings that the user chose, as opposed to those left at their defaults."""

    # fmt: off
    model: str | None = flag(
        None, text, "a Python file that defines the model", MODEL, metavar="FILE.py", variable="")
    module: str | None = flag(
        None, text, "an importable module that defines the model", MODEL, metavar="PKG", variable="")
    class_name: str | None = flag(
        None, text, "the model's class or factory function", MODEL, metavar="NAME", variable="")
    pretrained: str | None = flag(
        None, text, "build the class with from_pretrained(ID)", MODEL, metavar="ID", variable="")
    random_weights: bool = flag(False, boolean, "build a hub model from its configuration alone", MODEL)
    trust_remote_code: bool = flag(False, boolean, "run the Python code that a hub model brings", MODEL, variable="")
    input_shape: tuple[InputShape, ...] = flag(
        (), parsers.input_shape, "1,128 or 1x128 or name=1,128:int64; once for each input", MODEL,
        metavar="SHAPE", repeats="append")
    inputs: str | None = flag(None, text, "inputs from a .npy, .npz or .safetensors file", MODEL, metavar="FILE")
    batch_size: int | None = flag(
        None, integer(1, 2**20), "cut or repeat the inputs along their first axis", MODEL,
        metavar="N", aliases=("batchsize", "batch_sizes"), words=r"[0-9, ]+")
    seed: int = flag(42, integer(0, 2**63 - 1), "seeds generated inputs and random weights", MODEL, metavar="N")
    dynamic: bool = flag(False, boolean, "one artifact for every batch size and length", MODEL, keyed=True)

    dtype: str | None = flag(
        None, parsers.precision, "float32, float16, bfloat16, int8 or float8 (default: the model's own)", BUILD,
        metavar="DTYPE", aliases=("kernel_type",), keyed=True,
        synonyms=("precision", "quantize", "quantization", "half", "fp16", "bf16", "fp8", "int8"))
    activation_ranges: str | None = flag(
        None, parsers.ranges, "for int8: dynamic or calibrated (default: calibrated if there are --inputs)", BUILD,
        metavar="HOW", keyed=True)
    quant_file: str | None = flag(None, text, "for int8: ranges and precisions, as JSON", BUILD, metavar="FILE")
    target: str | None = flag(
        None, text, "x86-64-v3, aarch64, an LLVM CPU name, sm_90, pascal or the like (default: the device's)", BUILD,
        metavar="TARGET", keyed=True)
    compile_timeout: float = flag(
        900.0, number(allow_zero=False), "seconds that the compiler may take", BUILD, metavar="SECONDS")
    bisect_timeout: float = flag(
        120.0, number(allow_zero=True), "seconds that a failing build may spend on finding the op at fault", BUILD,
        metavar="SECONDS", keyed=True)
    additional_compile_args: tuple[str, ...] = flag(
        (), shell_words, "more flags for iree-compile", BUILD,
        metavar="FLAGS", repeats="extend", shared=True, keyed=True)
    enable_conv_transform: bool = flag(
        False, boolean, "force channels-last convolutions", BUILD, shared=True, keyed=True)
    enable_img2col_transform: bool = flag(
        False, boolean, "force convolutions as matrix products", BUILD, shared=True, keyed=True)
    use_winograd: bool = flag(False, boolean, "force Winograd wherever it applies", BUILD, shared=True, keyed=True)
    wg_level: int = flag(
        1, integer(0, 3), "Winograd: 0 never, 1 where faster, 2 and 3 always, in blocks of 2 and 4", BUILD,
        metavar="N", keyed=True)
    disable_channels_last: bool = flag(
        False, boolean, "leave convolutions channels-first, and so to IREE", BUILD, keyed=True)
    disable_fused_projections: bool = flag(False, boolean, "keep q, k and v as three products", BUILD, keyed=True)
    disable_fa3: bool = flag(False, boolean, "no fused attention kernel", BUILD, keyed=True)
    disable_graph_fusion: bool = flag(False, boolean, "no fusion, ours or IREE's optional ones", BUILD, keyed=True)
    disable_avx512: bool = flag(False, boolean, "build for x86-64-v3 at most", BUILD)
    disable_avx_fma3: bool = flag(False, boolean, "build for x86-64-v2 at most, which has only SSE", BUILD)
    use_x86: bool = flag(False, boolean, "build for x86-64", BUILD)
    use_arm: bool = flag(False, boolean, "build for aarch64", BUILD)
    enable_tf32: bool = flag(False, boolean, "TF32 matrix math on cuda", BUILD, shared=True, keyed=True)
    compile_export_mode: str = flag(
        "export_aoti", parsers.mode, "export_aoti (ahead of time), compile (through torch.compile) or disabled", BUILD,
        metavar="MODE")
    frozen: bool = flag(
        False, boolean, "through torch.compile: do not read the weights for changes in each call", BUILD)

    ckpt: str = flag(
        "black-forest-labs/FLUX.1-schnell", text, "a diffusers pipeline's hub id or folder", GENERATE,
        metavar="ID", variable="")
    prompt: str | None = flag(None, text, "what the image should show", GENERATE, metavar="TEXT", variable="")
    negative_prompt: str | None = flag(None, text, "what it should not", GENERATE, metavar="TEXT", variable="")
    num_inference_steps: int = flag(4, integer(1, 10_000), "denoising steps", GENERATE, metavar="N")
    height: int | None = flag(None, integer(1, 2**14), "in pixels (default: the pipeline's)", GENERATE, metavar="N")
    width: int | None = flag(None, integer(1, 2**14), "in pixels (default: the pipeline's)", GENERATE, metavar="N")
    guidance_scale: float | None = flag(
        None, number(allow_zero=True), "the prompt's weight (default: the pipeline's)", GENERATE, metavar="X")
    output_file: str = flag("output.png", text, "the image to write", GENERATE, metavar="FILE")
    disable_bf16: bool = flag(False, boolean, "float32, in place of bfloat16 or the checkpoint's type", GENERATE)
    disable_quant: bool = flag(False, boolean, "no float8 matrix products on Hopper", GENERATE)

    tuning_level: int = flag(0, integer(0, 1), "1: a short search for ops with no tuning record", RECORDS, metavar="N")
    quick_select: bool = flag(False, boolean, "no search, as with --tuning-level 0", RECORDS)
    model_config_path: str | None = flag(
        None, text, "a tuning file, or a folder of them", RECORDS, metavar="PATH", shared=True)
    import_algo_file: str | None = flag(None, text, "a tuning file to build with", RECORDS, metavar="FILE")
    export_algo_file: str | None = flag(None, text, "add the model's records to this file", RECORDS, metavar="FILE")
    disable_inductor_tuning_flags: bool = flag(False, boolean, "ignore tuning records", RECORDS)
    scheduler: str | None = flag(
        None, parsers.scheduler, "do the work on this Dask cluster", CLUSTER, metavar="tcp://HOST:PORT", variable="")

    verify: bool = flag(True, boolean, "compare with the original; --no-verify turns it off", VERIFY)
    rtol: float | None = flag(None, number(allow_zero=True), "the bound on the relative L2 error", VERIFY, metavar="X")
    atol: float | None = flag(
        None, number(allow_zero=True), "the bound on any one element's error", VERIFY, metavar="X")
    reproducer_dir: str | None = flag(
        None, text, "where a fault's reproducer goes (default: under the cache)", VERIFY, metavar="DIR")

    device: str = flag(
        "cpu", parsers.device, "cpu, cpu-task, cpu-sync, cuda[:N] or vulkan[:N]", RUN, metavar="DEVICE", shared=True)
    device_id: int | None = flag(None, integer(0, 9999), "which GPU, as the N of --device", RUN, metavar="N")
    use_cuda: bool = flag(False, boolean, "as --device cuda", RUN, aliases=("use_llm_cuda",))
    task_topology_max_group_count: int | None = flag(
        None, integer(1, 64), "CPU workers, also --threads (default: the usable cores)", RUN,
        metavar="N", aliases=("threads",), shared=True)
    numa_node_id: int = flag(-1, integer(-1, 1023), "bind the workers and the weights to this node", RUN, metavar="N")
    device_allocator: tuple[str, ...] = flag(
        ("caching",), parsers.allocators, "any of debug and caching", RUN,
        metavar="NAMES", repeats="extend", words=r"(debug|caching|[ ,])+", shared=True)
    additional_runtime_args: tuple[str, ...] = flag(
        (), shell_words, "flags for IREE's runtime", RUN, metavar="FLAGS", repeats="extend", shared=True)
    vulkan_debug_utils: bool = flag(False, boolean, "Vulkan's debug utilities", RUN, shared=True)
    vulkan_validation_layers: bool = flag(False, boolean, "Vulkan's validation layers", RUN, shared=True)
    enable_tensor_debug: bool = flag(False, boolean, "save every dispatch's results as .npy files", RUN)
    debug_data_dir: str = flag(".", text, "where the folder of those files goes", RUN, metavar="DIR")
    save_outputs: str | None = flag(
        None, text, "save the outputs as .npy, .npz or .safetensors", OUTPUT, metavar="FILE")

    num_warmup_iterations: int = flag(5, integer(0, 10**6), "untimed calls", TIMING, metavar="N", shared=True)
    num_iterations: int = flag(100, integer(1, 10**7), "timed calls", TIMING, metavar="N", shared=True)
    report: str | None = flag(None, text, "write the result as one HTML page", TIMING, metavar="FILE", variable="")
    onnx_bench: bool = flag(False, boolean, "time ONNX Runtime too", BENCH, shared=True)
    ablate: bool = flag(False, boolean, "turn our optimisations on one at a time, and time each", BENCH)
    trace_file: str | None = flag(None, text, "write a Chrome trace (.json or .gz)", TRACE, metavar="FILE")
    profile_config: str | None = flag(
        None, text, "run the model through the step windows of this YAML, TOML or JSON file", RUN, metavar="FILE")
    dispatch_benchmarks: str | None = flag(
        None, parsers.dispatch_selection, "time these dispatches alone: All, None or indices", RUN,
        metavar="WHICH", words=r"all|none|[0-9, ]+", shared=True)
    dispatch_benchmarks_dir: str = flag(
        "temp_dispatch_benchmarks", text, "where the dispatch dumps go", RUN, metavar="DIR", shared=True)
    # fmt: on

    @property
    def backend(self) -> str:
        return parsers.backend_of(self.device)

    @property
    def calibrates(self) -> bool:
        return self.activation_ranges == "calibrated" or (self.activation_ranges is None and bool(self.inputs))

    @property
    def device_index(self) -> int | None:
        return parsers.index_of(self.device) if self.device_id is None else self.device_id


FLAGS = flags_of(Options)
