"""Lists the jobs of each part. The parts are in order of importance, and so are the jobs within one."""

from __future__ import annotations

from gpu.scheduler import Job, Part

_MODELS = ("minilm-l6", "bert-base-uncased", "resnet-50", "vit-base")
_CHECKED = (*_MODELS, "llama")
_CUDA, _VULKAN = ("cuda", "float16"), ("vulkan", "float32")
_PRECISIONS = (_CUDA, _VULKAN, ("cuda", "float32"))
_STOCK_PROGRAMS = ("padded-convs", "pad-alone", "convs", "convs-padded-by-gather", "conv-3x3", "conv-1x1")

PARTS = {
    "smoke": Part(
        "the devices and versions, and a tiny ViT on each back end; about a minute",
        [Job("tools.doctor"), *(Job("answers.check", "tiny-vit", *where, "static") for where in _PRECISIONS)],
        limit_s=180,
    ),
    "answers": Part(
        "five architectures against PyTorch: 100 calls in a row, and 100 from threads with streams of their own",
        [
            *(Job("answers.check", name, *where, "static") for where in _PRECISIONS for name in _CHECKED),
            *(Job("answers.check", name, *where, "dynamic") for where in (_CUDA, _VULKAN) for name in _CHECKED),
        ],
    ),
    "speed": Part(
        "cuda in float16, beside torch.compile with CUDA graphs and beside cuBLAS",
        [
            Job("speed.matmul"),
            *(Job("speed.cuda", name, batch) for batch in (1, 32) for name in ("bert-base-uncased", "resnet-50")),
        ],
        ready_share=0.5,
    ),
    "flux": Part(
        "three of FLUX.1's blocks at full width, beside eager PyTorch; it needs diffusers",
        [Job("speed.flux", dtype) for dtype in ("float16", "bfloat16")],
        ready_share=0.8,
    ),
    "vulkan-speed": Part(
        "Vulkan, beside stock IREE", [Job("speed.vulkan", name) for name in _MODELS], ready_share=0.75
    ),
    "stock-vulkan": Part(
        "an experiment on why stock IREE's convolutions are wrong on an H100",
        [Job("stock_vulkan.experiment", program) for program in _STOCK_PROGRAMS],
        ready_share=0.3,
    ),
    "tools": Part(
        "profile, dispatch dumps and tune",
        [
            Job("tools.profile", "bert-base-uncased", *_CUDA),
            Job("tools.profile", "resnet-50", *_CUDA),
            Job("tools.profile", "minilm-l6", *_VULKAN),
            # A dump is timed on unfilled buffers, where an embedding's lookup may fault.
            *(Job("tools.dump", "resnet-50", *where) for where in (_CUDA, _VULKAN)),
            *(Job("tools.tune", "minilm-l6", *where) for where in (_CUDA, _VULKAN)),
        ],
        ready_share=0.4,
    ),
    "tests": Part(
        "the tests in tests/gpu that need a device", [Job("tools.tests", "cuda"), Job("tools.tests", "vulkan")]
    ),
    "cpu": Part(
        "the host's processor: the kernels against its limits, scaling with threads, and the peers",
        [
            Job("speed.cpu_limits"),
            *(Job("speed.cpu_scaling", name) for name in _MODELS),
            *(Job("speed.cpu", name, "float32") for name in _MODELS),
            *(Job("speed.cpu", "bert-base-uncased", dtype) for dtype in ("bfloat16", "int8")),
        ],
        ready_share=0.6,
    ),
}
