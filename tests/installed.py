"""What scripts/test-install runs in each environment: a job for the extra that is named, or for `none` or `runtime`."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import runner

NET = ("net.py", "--class-name", "net", "--input-shape", "8,64")


def tankrun(*words, status=0):
    command = [Path(sys.executable).with_name("tankrun"), *words, "--json", "-"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == status, ended.stderr
    return json.loads(ended.stdout)


def none():
    assert tankrun("bench", *NET, "--num_iterations", "3", "--report", "out.html")["verified"]
    tankrun("compile", *NET, "-o", "net.tankrun")
    assert tankrun("run", "net.tankrun")["verified"] and "<svg" in Path("out.html").read_text()
    assert "tankrun[hub]" in tankrun("run", "minilm-l6", "--random-weights", status=2)["error"]


def runtime():
    import numpy as np

    import tank

    files = [path for path in Path(sys.prefix).rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 150e6
    assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("iree.compiler")
    for name in ("net.tankrun", "cache"):
        shutil.copytree(Path("../none.job", name), name)
    (entry,) = (item for item in tank.Tank().ls().entries if item.kind == "model")
    for name in ("net.tankrun", entry.id):
        assert runner.load(name, mmap=True)(np.ones((8, 64), "float32")).shape == (8, 48)
        assert all(tankrun(command, name)["verified"] for command in ("run", "check", "bench"))
    bundle = "net.tankrun"
    for words in (
        ("compile", *NET),
        ("bench", bundle, "--report", "out.html"),
        ("profile", bundle),
        ("tank", "keygen"),
    ):
        assert "-m pip install tankrun" in tankrun(*words, status=2)["error"]
    ended = subprocess.run(
        [sys.executable, "-c", "import runner; runner.compile(abs)"], capture_output=True, check=False
    )
    assert b"UsageError: This needs torch" in ended.stderr


def hub():
    assert tankrun("run", "minilm-l6", "--random-weights", "--offline")["verified"]


def onnx():
    import onnx

    text = '<ir_version: 9, opset_import: ["" : 18]> net (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    assert tankrun("run", "net.onnx")["verified"]


def cuda():
    assert tankrun("compile", *NET, "--target", "sm_90")["recipe"] == "fused"


def diffusion():
    import pipelines

    folder = pipelines.saved(pipelines.stable_diffusion, "checkpoint")
    assert tankrun("generate", "--ckpt", folder, "--prompt", "a cat")["verified"] and Path("output.png").exists()


def speech():
    import decoders
    import soundfile

    soundfile.write("sound.flac", [0.1, -0.1] * 4000, 44_100)
    assert tankrun("generate", "--ckpt", decoders.saved("checkpoint", "whisper"), "--audio", "sound.flac")["verified"]


def cluster():
    import distributed

    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as own:
        assert tankrun("tune", *NET, "--budget", "40", "--scheduler", own.scheduler_address)["sites"][0]["trials"]


def peers():
    rows = tankrun("bench", *NET, "--num_iterations", "3", "--against", "onnxruntime,openvino")["engines"]
    assert [row["correct"] for row in rows] == [True] * 3, rows


def timm():
    import timm

    timm.models.save_for_hf(timm.create_model("test_resnet"), "checkpoint", safe_serialization=True)
    assert tankrun("run", "./checkpoint")["verified"]


if __name__ == "__main__":
    assert Path(runner.__file__).is_relative_to(sys.prefix)
    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(64, 48)\n")
    {job.__name__: job for job in (none, runtime, hub, onnx, cuda, diffusion, speech, cluster, peers, timm)}[
        sys.argv[1]
    ]()
