import json

import pytest

from tank import TankError
from tank.manifest import Blob, Key, Manifest

MANIFEST = Manifest(Key("model", {"a": 1.5}), {}, {"model.vmfb": Blob("0" * 64, 3)}, {"x": [None]})


def read(tmp_path, content):
    (tmp_path / "manifest.json").write_bytes(content)
    return Manifest.read(tmp_path / "manifest.json")


def edited(**changes):
    return json.dumps(json.loads(MANIFEST.encode()) | changes).encode()


def test_a_manifest_survives_reformatting(tmp_path):
    assert read(tmp_path, edited()) == MANIFEST


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edited(format=2, files="anything"), "has format 2.*\nUpgrade"),
        (edited(metadata={"x": [1]}), "has been changed"),
        (edited(files={"a.bin": {"sha256": "../x", "size": 1}}), "not a readable manifest"),
        (b"[" * 100_000, "not a readable manifest"),
        (b"\xff", "not a readable manifest"),
    ],
    ids=["newer", "edited", "digest", "deep", "binary"],
)
def test_a_bad_manifest_is_refused_by_cause(tmp_path, content, message):
    with pytest.raises(TankError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["../up", "/root", "a/b", "a\\b", "c:x", "..", "nul.txt", "end.", "a\n", "", "UPPER"])
def test_a_file_name_must_be_plain_everywhere(tmp_path, name):
    with pytest.raises(TankError, match="not a plain file name"):
        read(tmp_path, edited(files={name: {"sha256": "0" * 64, "size": 1}}))
