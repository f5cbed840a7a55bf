"""Declares the flags. Each field of `Options` is one setting, and the only place where its flag is declared."""

from __future__ import annotations

from dataclasses import dataclass

from runner.core.options import parsers
from runner.core.options.parsers import InputShape
from tank.flags import boolean, flag, flags_of, integer, number, shell_words, text
from tank.options import TankOptions

MODEL, BUILD, VERIFY, RUN, OUTPUT = "model", "build", "verification", "running", "output"
TIMING, BENCH, TRACE, RECORDS, CLUSTER, GENERATE = "timing", "benchmark", "tracing", "tuning", "cluster", "generating"

QUANTIZED = ("int16", "int8", "int4", "float8")


@dataclass(frozen=True, kw_only=True)
class Options(TankOptions):
    """Holds every setting, already checked. Below the public API, settings are passed only in one of these."""

    given: frozenset[str] = frozenset()
    """The user chose these settings. The others were left at their defaults."""

    # fmt: off
    model: str | None = flag(
        None, text, "a Python file that defines the model", MODEL, metavar="FILE.py", variable="")
    module: str | None = flag(
        None, text, "an importable module that defines the model", MODEL, metavar="PKG", variable="")
    class_name: str | None = flag(
        None, text, "the class or factory function that builds the model", MODEL, metavar="NAME", variable="")
    pretrained: str | None = flag(
        None, text, "build the class with from_pretrained(ID)", MODEL, metavar="ID", variable="")
    random_weights: bool = flag(False, boolean, "give a hub model random weights, and download only its config", MODEL)
    trust_remote_code: bool = flag(False, boolean, "run a hub model's own Python code", MODEL, variable="")
    input_shape: tuple[InputShape, ...] = flag(
        (), parsers.input_shape,
        "the shape of one input, as 1,128 or 1x128 or name=1,128:int64; give it once for each input", MODEL,
        metavar="SHAPE", repeats="append")
    inputs: str | None = flag(None, text, "a .npy, .npz or .safetensors file of inputs", MODEL, metavar="FILE")
    batch_size: int | None = flag(
        None, integer(1, 2**20), "cut or repeat the inputs to this size along their first axis", MODEL, metavar="N",
        aliases=("batchsize", "batch_sizes"), words=r"[0-9, ]+")
    seed: int = flag(
        42, integer(0, 2**63 - 1), "the seed of generated inputs and random weights, and if given of sampled text",
        MODEL, metavar="N")
    dynamic: bool = flag(False, boolean, "compile once for every batch size and sequence length", MODEL, keyed=True)
    task: str = flag(
        "forward", parsers.task, "what to compile: one forward call, or generate for a transformers model's generate",
        MODEL, metavar="TASK", keyed=True, variable="")
    max_length: int | None = flag(
        None, integer(2, 2**24), "the most tokens that a prompt and its continuation may have (default: the model's)",
        MODEL, metavar="N", keyed=True)

    dtype: str | None = flag(
        None, parsers.precision,
        "float32, float16, bfloat16, int16, int8, int4 or float8 (default: the model's own)",
        BUILD, metavar="DTYPE", aliases=("kernel_type",), keyed=True,
        synonyms=("precision", "quantize", "quantization", "half", "fp16", "bf16", "fp8", "int8", "int4"))
    activation_ranges: str | None = flag(
        None, parsers.ranges,
        "how int8 finds activation ranges: dynamic or calibrated (default: calibrated if there are --inputs)", BUILD,
        metavar="HOW", keyed=True)
    quant_file: str | None = flag(None, text, "a JSON file of each layer's precision and ranges", BUILD, metavar="FILE")
    skip_padding: bool | None = flag(
        None, boolean, "return zeros at padded positions, to save their work (default: skip it only if it is unseen)",
        BUILD, keyed=True)
    target: str | None = flag(
        None, text, "compile for x86-64-v3, aarch64, an LLVM CPU name, sm_90, pascal, ... (default: the device)", BUILD,
        metavar="TARGET", keyed=True)
    compile_timeout: float = flag(
        900.0, number(allow_zero=False), "stop the compiler after this many seconds", BUILD, metavar="SECONDS")
    bisect_timeout: float = flag(
        120.0, number(allow_zero=True), "seconds that a failing build may spend on finding the op at fault", BUILD,
        metavar="SECONDS", keyed=True)
    additional_compile_args: tuple[str, ...] = flag(
        (), shell_words, "extra flags for iree-compile, the compiler that tankrun runs", BUILD, metavar="FLAGS",
        repeats="extend", shared=True, keyed=True)
    enable_conv_transform: bool = flag(
        False, boolean, "force the channels-last (NHWC) layout for convolutions", BUILD, shared=True, keyed=True)
    enable_img2col_transform: bool = flag(
        False, boolean, "force convolutions to run as matrix multiplications (im2col)", BUILD, shared=True, keyed=True)
    use_winograd: bool = flag(
        False, boolean, "force Winograd's algorithm for all convolutions it suits", BUILD, shared=True, keyed=True)
    wg_level: int = flag(
        1, integer(0, 3), "Winograd convolutions: 0 never, 1 where faster, 2 always with 2x2 tiles, 3 always with 4x4",
        BUILD, metavar="N", keyed=True)
    disable_channels_last: bool = flag(
        False, boolean, "keep convolutions channels-first, which uses IREE's generic code and not tankrun's kernels",
        BUILD, keyed=True)
    disable_fused_projections: bool = flag(
        False, boolean, "do not merge attention's query, key and value projections into one matmul", BUILD, keyed=True)
    disable_fa3: bool = flag(False, boolean, "do not use the fused attention kernel", BUILD, keyed=True)
    disable_graph_fusion: bool = flag(
        False, boolean, "turn off tankrun's op fusions, and those of IREE's that are optional", BUILD, keyed=True)
    disable_avx512: bool = flag(False, boolean, "use no AVX-512, by building for x86-64-v3 at most", BUILD)
    disable_avx_fma3: bool = flag(False, boolean, "use no AVX or FMA, by building for x86-64-v2 at most", BUILD)
    use_x86: bool = flag(False, boolean, "build for x86-64", BUILD)
    use_arm: bool = flag(False, boolean, "build for aarch64", BUILD)
    enable_tf32: bool = flag(
        False, boolean, "use the faster, less precise TF32 for float32 matmuls on cuda", BUILD, shared=True, keyed=True)
    compile_export_mode: str = flag(
        "export_aoti", parsers.mode,
        "how to run the model: export_aoti (compiled ahead of time), compile (through torch.compile) or disabled",
        BUILD, metavar="MODE")
    frozen: bool = flag(
        False, boolean,
        "through torch.compile, assume that weights stay the same, and skip the full check on each call", BUILD)

    ckpt: str = flag(
        "black-forest-labs/FLUX.1-schnell", text,
        "the hub id or folder of a language model, a speech model or a diffusers pipeline; or a bundle", GENERATE,
        metavar="ID", variable="")
    prompt: str | None = flag(
        None, text, "the text to answer or continue, or what the image should show", GENERATE, metavar="TEXT",
        variable="")
    audio: str | None = flag(None, text, "the sound file to transcribe", GENERATE, metavar="FILE", variable="")
    language: str | None = flag(
        None, text, "the language that is spoken, such as en (default: detect it)", GENERATE, metavar="CODE",
        variable="")
    chat: bool = flag(True, boolean, "put the prompt in the model's chat template; --no-chat does not", GENERATE)
    tokenizer: str | None = flag(
        None, text, "the tokenizer's hub id or folder (default: the model's)", GENERATE, metavar="ID", variable="")
    max_new_tokens: int | None = flag(
        None, integer(1, 2**24), "the most tokens to generate (default: 256, and 64 for a timing)", GENERATE,
        metavar="N")
    temperature: float | None = flag(
        None, number(allow_zero=True), "sample at this temperature, or with 0 do not (default: the model's)", GENERATE,
        metavar="X")
    top_k: int | None = flag(None, integer(0, 2**24), "sample among the N likeliest tokens", GENERATE, metavar="N")
    top_p: float | None = flag(
        None, number(allow_zero=False), "sample among the likeliest tokens that make up this probability", GENERATE,
        metavar="X")
    repetition_penalty: float | None = flag(
        None, number(allow_zero=False), "above 1, this makes tokens that have occurred less likely", GENERATE,
        metavar="X")
    negative_prompt: str | None = flag(None, text, "what not to show", GENERATE, metavar="TEXT", variable="")
    num_inference_steps: int = flag(4, integer(1, 10_000), "the number of denoising steps", GENERATE, metavar="N")
    height: int | None = flag(None, integer(1, 2**14), "image height (default: the pipeline's)", GENERATE, metavar="N")
    width: int | None = flag(None, integer(1, 2**14), "image width (default: the pipeline's)", GENERATE, metavar="N")
    guidance_scale: float | None = flag(
        None, number(allow_zero=True), "the prompt's weight (default: the pipeline's)", GENERATE, metavar="X")
    output_file: str = flag("output.png", text, "the image to write", GENERATE, metavar="FILE")
    disable_bf16: bool = flag(False, boolean, "use float32, not bfloat16 or the checkpoint's dtype", GENERATE)
    disable_quant: bool = flag(False, boolean, "do not use float8 matmuls on Hopper GPUs", GENERATE)

    tuning_level: int = flag(
        0, integer(0, 1), "1 briefly searches for faster configs of untuned kernels", RECORDS, metavar="N")
    quick_select: bool = flag(False, boolean, "do not search for kernel configs, as with --tuning-level 0", RECORDS)
    model_config_path: str | None = flag(
        None, text, "build with this tuning file, or folder of them", RECORDS, metavar="PATH", shared=True)
    import_algo_file: str | None = flag(None, text, "build with this tuning file", RECORDS, metavar="FILE")
    export_algo_file: str | None = flag(
        None, text, "add the model's tuned kernel configs to this tuning file", RECORDS, metavar="FILE")
    disable_inductor_tuning_flags: bool = flag(
        False, boolean, "ignore tuning records, and use default configs", RECORDS)
    max_error: float | None = flag(
        None, number(allow_zero=False), "choose each layer's precision, for the fastest build within this error",
        RECORDS, metavar="X", variable="")
    metric: str | None = flag(
        None, parsers.metric, "how to measure the error on --inputs: l2 (the default), cosine, top1 or kl", RECORDS,
        metavar="NAME", variable="")
    export_quant_file: str | None = flag(
        None, text, "write the precisions that --max-error gives, as a quantization file", RECORDS, metavar="FILE",
        variable="")
    scheduler: str | None = flag(
        None, parsers.scheduler, "do the work on this Dask cluster", CLUSTER, metavar="tcp://HOST:PORT", variable="")

    verify: bool = flag(True, boolean, "compare the outputs with the original's; --no-verify skips it", VERIFY)
    rtol: float | None = flag(
        None, number(allow_zero=True), "the largest relative L2 error that passes", VERIFY, metavar="X")
    atol: float | None = flag(
        None, number(allow_zero=True), "the largest absolute error of one element that passes", VERIFY, metavar="X")
    reproducer_dir: str | None = flag(
        None, text, "where to save a failure's reproducer (default: in the cache)", VERIFY, metavar="DIR")

    device: str = flag(
        "cpu", parsers.device, "cpu, cuda[:N] or vulkan[:N]; cpu-task forces a thread pool, and cpu-sync has none", RUN,
        metavar="DEVICE", shared=True)
    device_id: int | None = flag(None, integer(0, 9999), "which GPU to use, like the N of --device", RUN, metavar="N")
    use_cuda: bool = flag(False, boolean, "the same as --device cuda", RUN, aliases=("use_llm_cuda",))
    task_topology_max_group_count: int | None = flag(
        None, integer(1, 64), "the number of CPU threads, also --threads (default: the usable cores)", RUN, metavar="N",
        aliases=("threads",), shared=True)
    numa_node_id: int = flag(-1, integer(-1, 1023), "run on this NUMA node, with its memory", RUN, metavar="N")
    mmap: bool | None = flag(
        None, boolean, "map the weights, so that processes share one copy (default: from the tank, and not a bundle)",
        RUN)
    device_allocator: tuple[str, ...] = flag(
        ("caching",), parsers.allocators,
        "how to allocate buffers: caching reuses freed ones, and debug helps to find memory bugs; or both", RUN,
        metavar="NAMES", repeats="extend", words=r"(debug|caching|[ ,])+", shared=True)
    additional_runtime_args: tuple[str, ...] = flag(
        (), shell_words, "extra flags for IREE's runtime, which executes the compiled model", RUN, metavar="FLAGS",
        repeats="extend", shared=True)
    vulkan_debug_utils: bool = flag(False, boolean, "turn on Vulkan's debug utilities", RUN, shared=True)
    vulkan_validation_layers: bool = flag(False, boolean, "turn on Vulkan's validation layers", RUN, shared=True)
    enable_tensor_debug: bool = flag(False, boolean, "save the results of every kernel launch as .npy files", RUN)
    debug_data_dir: str = flag(".", text, "where --enable_tensor_debug makes its folder", RUN, metavar="DIR")
    save_outputs: str | None = flag(
        None, text, "save the outputs as .npy, .npz or .safetensors", OUTPUT, metavar="FILE")

    num_warmup_iterations: int = flag(
        5, integer(0, 10**6), "the number of untimed warm-up calls", TIMING, metavar="N", shared=True)
    num_iterations: int = flag(100, integer(1, 10**7), "the number of timed calls", TIMING, metavar="N", shared=True)
    report: str | None = flag(None, text, "write the result as one HTML page", TIMING, metavar="FILE", variable="")
    onnx_bench: bool = flag(False, boolean, "time ONNX Runtime too", BENCH, shared=True)
    ablate: bool = flag(False, boolean, "time tankrun's optimisations one at a time", BENCH)
    trace_file: str | None = flag(None, text, "write a Chrome trace (.json or .gz)", TRACE, metavar="FILE")
    profile_config: str | None = flag(
        None, text, "profile chosen steps of a run, as this YAML, TOML or JSON file describes", RUN, metavar="FILE")
    dispatch_benchmarks: str | None = flag(
        None, parsers.dispatch_selection,
        "time these dispatches (kernel launches) one by one: All, None or indices such as 0,2", RUN, metavar="WHICH",
        words=r"all|none|[0-9, ]+", shared=True)
    dispatch_benchmarks_dir: str = flag(
        "temp_dispatch_benchmarks", text, "the folder for --dispatch_benchmarks", RUN, metavar="DIR", shared=True)
    # fmt: on

    @property
    def backend(self) -> str:
        return parsers.backend_of(self.device)

    @property
    def generates(self) -> bool:
        return self.task == "generate"

    @property
    def block_bits(self) -> int | None:
        """Returns the bits of each weight, if the weights are quantized in blocks."""
        return 4 if self.dtype == "int4" else 8 if self.dtype == "int8" and self.generates else None

    @property
    def calibrates(self) -> bool:
        return self.activation_ranges == "calibrated" or (self.activation_ranges is None and bool(self.inputs))

    @property
    def device_index(self) -> int | None:
        return parsers.index_of(self.device) if self.device_id is None else self.device_id


FLAGS = flags_of(Options)
