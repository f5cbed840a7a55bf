"""Whatever a manifest, a catalogue or a configuration holds, the result is a value or a TankError."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tank import TankError, catalogue
from tank.config import Config, RemoteSettings
from tank.manifest import Blob, Key, Manifest, digest_of_json
from tank.options import from_keywords
from tank.results import Summary

MANIFEST = Manifest(Key("model", {"a": 1}), {"cpu": "x"}, {"a.bin": Blob("0" * 64, 3)}, {}, (Key("name", {}),))
CATALOGUE = (
    '[model.net]\nsource = "./net.onnx"\ninputs = ["1,3"]\nrtol = 0.001\n[model.net.configuration]\nlayers = 2\n'
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=400)
@given(st.data())
@pytest.mark.thorough
def test_a_manifest_with_any_value_anywhere(data):
    fields = node = json.loads(MANIFEST.encode())
    while (
        isinstance(node[(name := data.draw(st.sampled_from(sorted(node))))], dict)
        and node[name]
        and data.draw(st.booleans())
    ):
        node = node[name]
    node[name] = data.draw(values)
    fields["sha256"] = digest_of_json({name: item for name, item in fields.items() if name not in ("sha256", "format")})
    Path("manifest.json").write_text(json.dumps(fields))
    with contextlib.suppress(TankError):
        manifest = Manifest.read(Path("manifest.json"))
        assert Summary.of(manifest).size_bytes >= 0
        Path("manifest.json").write_bytes(manifest.encode())
        assert Manifest.read(Path("manifest.json")) == manifest


def spliced(original):
    places = st.tuples(
        st.integers(0, len(original)),
        st.integers(0, 8),
        st.binary(max_size=8) | st.text('[]{}=."\\\n0a-', max_size=8).map(str.encode),
    )
    return places.map(lambda place: original[: place[0]] + place[2] + original[place[0] + place[1] :])


@settings(max_examples=300)
@given(spliced(MANIFEST.encode()))
def test_a_manifest_with_any_bytes_changed_is_the_same_or_refused(content):
    Path("manifest.json").write_bytes(content)
    with contextlib.suppress(TankError):
        assert Manifest.read(Path("manifest.json")) == MANIFEST


@settings(max_examples=300)
@given(spliced(CATALOGUE.encode()))
def test_a_catalogue_with_any_bytes_changed(content):
    Path("own.toml").write_bytes(content)
    with contextlib.suppress(TankError):
        assert all(item.listing.source for item in catalogue.read([Path("own.toml")]).values())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x = " + "[" * 5000 + "]" * 5000, "nested more than 128 deep"),
        ("[model.net.configuration" + ".a" * 200 + "]", "nested more than 128 deep"),
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
        ("format = 2", "has format 2"),
        ('[model.net]\nsorce = "x"', "'net' .* unknown field `sorce`"),
        ('[model."../net"]\nsource = "x"', "letters, digits"),
        ("[model.net\n", "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_catalogue_is_refused_by_cause(content, message):
    Path("own.toml").write_text(content)
    with pytest.raises(TankError, match=message):
        catalogue.read([Path("own.toml")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_catalogue_as_windows_saves_it_has_paths_relative_to_itself(encoding, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/own.toml").write_text(CATALOGUE, encoding, newline="\r\n")
    assert catalogue.read([Path("a/own.toml")])["net"].path == str(tmp_path / "a/net.onnx")


def test_the_built_in_catalogue_has_a_small_model_of_each_kind():
    listings = [item.listing for item in catalogue.read().values()]
    assert len(listings) >= 15
    assert {listing.tags[0] for listing in listings if "small" in listing.tags} == {"text", "vision", "speech"}


def test_remotes_come_from_the_flag_or_the_variable_and_then_the_file(tmp_path, monkeypatch):
    (folder := tmp_path / "config/tankrun").mkdir(parents=True)
    (folder / "tank.toml").write_text(
        'max_size = "1.5 GiB"\n[[remote]]\nurl = "shared"\n'
        '[[remote]]\nurl = "https://a.test/tank/"\ntrusted = true\ntoken_variable = "A_TOKEN"\n'
    )
    monkeypatch.setenv("A_TOKEN", "a")
    monkeypatch.setenv("TANKRUN_TANK_URL", "gs://b, https://a.test/tank")
    shared, a = RemoteSettings(str(folder / "shared")), RemoteSettings("https://a.test/tank", True, "a")
    assert Config.of(from_keywords({"trust_remote": True})).remotes == (RemoteSettings("gs://b"), a, shared)
    config = Config.of(from_keywords({"tank_url": "gs://c", "trust_remote": True}))
    assert (config.remotes, config.max_bytes) == ((RemoteSettings("gs://c", True), shared, a), 3 * 2**29)
    (folder / "tank.toml").write_text('[[remote]]\nurl = "x"\ntrust = true')
    with pytest.raises(TankError, match=r"tank.toml is not valid: .*unknown field `trust`"):
        Config.of(from_keywords({}))


def test_the_configuration_may_be_another_file():
    Path("other.toml").write_text('max_size = "1kB"')
    assert [Config.of(from_keywords(own)).max_bytes for own in ({}, {"tank_config": "other.toml"})] == [None, 1000]
