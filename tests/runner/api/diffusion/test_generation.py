import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner.api.diffusion import checkpoints, stages
from runner.api.diffusion.generation import psnr_db
from runner.parser import options_from_keywords
from tests import pipelines
from tests.support import tankrun

SMALL = ("--prompt", "a red cat", "--height", 16, "--width", 24, "--num_inference_steps", 2)
EAGER = ("--compile_export_mode", "disabled")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    makers = (pipelines.flux, pipelines.stable_diffusion)
    return {make.__name__: pipelines.saved(make, tmp_path_factory.mktemp(make.__name__)) for make in makers}


@pytest.fixture
def generate(capfd, folders):
    def run(*flags, ckpt="stable_diffusion"):
        settings = dict(zip(SMALL[::2], SMALL[1::2], strict=True))
        default = [word for pair in settings.items() if pair[0] not in flags for word in pair]
        return tankrun(capfd, "generate", "--ckpt", folders.get(ckpt, ckpt), *default, *flags)

    return run


def stages_of(result, field):
    return {stage["name"]: stage[field] for stage in result["stages"]}


def pixels(path="output.png"):
    return np.array(Image.open(path))


@pytest.mark.parametrize(
    ("ckpt", "calls"),
    [
        ("flux", {"text_encoder": 1, "text_encoder_2": 1, "transformer": 2, "vae": 1}),
        pytest.param("stable_diffusion", {"text_encoder": 2, "unet": 2, "vae": 1}, marks=pytest.mark.thorough),
    ],
)
def test_each_component_is_compiled_once_for_any_prompt_and_the_image_is_eagers(generate, compiles, ckpt, calls):
    flags = ("--against", "eager", "--num_iterations", 1, "--trace-file", "trace.json")
    status, result, err = generate(*flags, ckpt=ckpt)
    assert (status, result["verified"], result["cache"], stages_of(result, "calls")) == (0, True, "miss", calls), err
    assert result["against"]["psnr_db"] > 50 and "Step 2 of 2" in err and pixels().shape == (16, 24, 3)
    assert calls.keys() <= {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}

    compiles.clear()
    _, again, _ = generate("--prompt", "a dog", "--output-file", "dog.png", ckpt=ckpt)
    assert (again["cache"], compiles) == ("hit", []) and (pixels() != pixels("dog.png")).any()


def test_each_setting_changes_the_image_and_the_same_ones_repeat_it(generate):
    def image(*flags, **checkpoint):
        status, result, err = generate(*EAGER, *flags, **checkpoint)
        assert (status, result["verified"], result["reason"]) == (0, None, "nothing was compiled"), err
        return pixels().tobytes()

    changes = {"--prompt": "a dog", "--negative_prompt": "a dog", "--guidance_scale": 2, "--seed": 1}
    changes |= {"--num_inference_steps": 3, "--height": 8, "--width": 8}
    images = [image(), image(), image(ckpt="flux"), *(image(*pair) for pair in changes.items())]
    assert images[0] == images[1] and len(set(images)) == len(images) - 1
    generate(*EAGER, "--output-file", "other.jpg")
    assert Image.open("other.jpg").format == "JPEG"


def test_a_checkpoint_keeps_its_precision_unless_told(generate):
    folder = pipelines.saved(pipelines.stable_diffusion, "half", torch.bfloat16)
    dtypes = [
        stages_of(generate(*EAGER, *flags, ckpt=folder)[1], "dtype")["unet"] for flags in ((), ["--disable_bf16"])
    ]
    assert dtypes == ["bfloat16", "float32"]


def test_hopper_gets_float8_for_the_denoiser_and_bfloat16_for_the_rest(folders):
    def precisions(**settings):
        options = checkpoints.with_default_precision(options_from_keywords({"ckpt": folders["flux"], **settings}))
        _, (encoder, _, denoiser, _) = stages.compiled(checkpoints.load(options), options)
        return denoiser.options.dtype, encoder.options.dtype, encoder.component.dtype

    assert precisions(target="sm_90") == ("float8", None, torch.bfloat16)
    assert precisions(target="sm_90", disable_quant=True) == precisions(target="sm_80") == (None, None, torch.bfloat16)
    assert precisions(target="sm_90", disable_bf16=True) == ("float8", None, torch.float32)


class Twice(diffusers.DiffusionPipeline):
    """Applies one module twice, and is the smallest pipeline that can be compiled."""

    def __init__(self, unet):
        super().__init__()
        self.register_modules(unet=unet)

    @torch.no_grad()
    def __call__(self, x):
        return self.unet(self.unet(x))


@pytest.mark.parametrize("mode", ["export_aoti", "compile", "disabled"])
def test_a_compiled_pipeline_leaves_the_original_alone_and_follows_its_weights(mode, compiles):
    original, x = Twice(torch.nn.Linear(4, 4).eval()), torch.randn(3, 4)
    fast = runner.compile(original, (x,), compile_export_mode=mode)
    assert (type(fast), len(compiles), "forward" in vars(original.unet)) == (Twice, mode != "disabled", False)
    assert len(fast.unet.forward.builds) == (mode == "export_aoti")
    with torch.no_grad():
        original.unet.weight.mul_(2)
    torch.testing.assert_close(fast(x), original(x))
    assert len(compiles) == (mode != "disabled")
    with pytest.raises(runner.RunnerError, match="already compiled"):
        runner.compile(fast)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "least_db"),
    [(("--compile_export_mode", "compile"), 50), (("--dtype", "bfloat16"), 25), (("--dtype", "int8"), 25)],
)
def test_other_modes_and_precisions(generate, flags, least_db):
    status, result, err = generate(*flags, "--against", "eager", "--num_iterations", 1, ckpt="flux")
    assert (status, result.get("verified")) == (0, True) and result["against"]["psnr_db"] > least_db, err


@pytest.mark.thorough
def test_the_denoiser_and_the_decoder_are_ablated_and_a_switch_takes_its_step_away(generate):
    status, result, err = generate("--ablate", "--disable_fa3", "--num_iterations", 1, ckpt="flux")
    ablations = {name: own["ablation"] for name, own in stages_of(result, "ablation").items() if own}
    steps = [step["engine"]["name"] for step in ablations["transformer"]]
    assert (status, list(ablations), "matmul" in steps, "attention" in steps) == (
        0,
        ["transformer", "vae"],
        True,
        False,
    ), err


@pytest.mark.parametrize(
    ("flags", "ckpt", "message"),
    [
        (("--output-file", "cat.txt"), "flux", "not named as an image is"),
        (("--ablate", *EAGER), "flux", "Leave out --compile_export_mode"),
        (("--height", 7, *EAGER), "stable_diffusion", "rejects its settings"),
        ((), "./nowhere", "neither a folder nor a hub id"),
        ((), ".", "must hold model_index.json"),
    ],
)
def test_bad_input_is_a_clear_error_and_writes_no_image(generate, flags, ckpt, message):
    status, _, err = generate(*flags, ckpt=ckpt)
    assert (status, message in err, Path("output.png").exists()) == (2, True, False), err


def test_a_checkpoint_that_cannot_fit_is_refused_before_it_is_loaded(generate, monkeypatch):
    monkeypatch.setattr("runner.perf.bench.memory.available", lambda: 1000)
    status, _, err = generate()
    assert (status, "of memory is free" in err, "Loading" in err) == (2, True, False)


def test_psnr_is_of_values_up_to_one():
    assert psnr_db(np.zeros(4), np.full(4, 0.01)) == pytest.approx(40) and psnr_db(np.ones(4), np.ones(4)) is None
