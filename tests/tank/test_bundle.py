import pytest

from tank import TankError, bundle
from tank.manifest import Key
from tank.store import Store


@pytest.fixture
def entry(cache):
    def make(**contents):
        store = Store(cache)
        with store.staging() as folder:
            for name, content in contents.items():
                (folder / name).write_text(content)
            return store.put(Key("model", contents), {name: folder / name for name in contents}, {})

    return make


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != "manifest.json"}


def test_saving_again_replaces_only_the_bundles_own_files(entry, tmp_path):
    folder = tmp_path / "a" / "b"
    bundle.write(entry(one="1", two="2"), folder)
    (folder / "notes").write_text("mine")
    bundle.write(entry(one="new"), folder)
    bundle.write(bundle.read(folder), folder)
    assert contents(folder) == {"one": "new", "notes": "mine"}
    with pytest.raises(TankError, match="in the way"):
        bundle.write(entry(notes="theirs"), folder)


def test_a_folder_of_other_files_is_never_written_to(entry, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(TankError, match="not a bundle's"):
        bundle.write(entry(one="1"), tmp_path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_a_failed_save_leaves_the_earlier_bundle_and_no_temporary_files(entry, tmp_path):
    bundle.write(entry(one="1"), tmp_path / "old")
    damaged = entry(one="2", two="3")
    damaged.paths["two"].write_text("4")
    for name in ("old", "new"):
        with pytest.raises(TankError, match="is damaged: its SHA-256 is"):
            bundle.write(damaged, tmp_path / name)
    assert contents(tmp_path / "old") == {"one": "1"}
    assert not (tmp_path / "new").exists()
