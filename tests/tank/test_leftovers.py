import itertools
import os
import shutil
import time
from pathlib import Path

import pytest

from tank import Tank, bundle
from tank.files import temporary_name
from tank.store import Store
from tests.support import python
from tests.tank.entries import put, stored

# For each n in turn, a fork does the work in a folder called n, and is killed just before its nth rename.
KILLED = """
    import itertools, os, shutil, signal, sys, tank.api, tank.push
    from pathlib import Path
    from tank import bundle
    from tank.store import Store
    for moment in itertools.count(1):
        folder, renames, store = Path(str(moment)), itertools.count(1), Store("cache")
        if os.path.exists("before"):
            shutil.copytree("before", folder)
        def hook(event, _):
            if event == "os.rename" and next(renames) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        if (pid := os.fork()) == 0:
            sys.addaudithook(hook)
            exec(sys.argv[1])
            os._exit(0)
        if os.waitpid(pid, 0)[1] != signal.SIGKILL:
            break
    print(moment)
"""


def killed_folders(work):
    return [Path(str(moment)) for moment in range(1, int(python(KILLED, work)))]


def partial_files(folder):
    return list(folder.rglob("*.partial"))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_save_works_after_one_that_was_killed_at_any_moment(is_first, cache):
    put(cache, one_bin=b"1", two_bin=b"2")
    earlier, later = (Store(root).open(put(root, **{f"{root}_bin": b"3"}, one_bin=b"4")) for root in ("old", "new"))
    if not is_first:
        bundle.write(earlier, Path("before"))
    folders = killed_folders("bundle.write(store.open(store.manifests()[0]), folder)")
    assert len(folders) >= 3 and all(map(partial_files, folders))
    for folder in folders:
        bundle.write(later, folder)
        assert sorted(os.listdir(folder)) == ["manifest.json", "new.bin", "one.bin"]
        assert bundle.read(folder).manifest == later.manifest


def test_a_push_clears_what_a_killed_one_left(cache):
    put(cache, "killed", one_bin=b"1")
    put("other", "other", two_bin=b"2")
    Tank().keygen()
    folders = killed_folders("tank.Tank().push(folder)")
    assert len(folders) == 5 and all(map(partial_files, folders))
    for folder in folders:
        assert (Tank("other").push(folder).failures, partial_files(folder)) == ((), [])
        assert Tank(f"local{folder}", trust_remote=True).pull(folder).failures == ()
        assert "other" in stored(f"local{folder}")


def test_a_killed_builds_staging_folder_goes_with_the_next_build_or_collection():
    work = """if True:
        with Store(folder).staging() as staging:
            (staging / "file").write_text("content")
            Store(folder).put(tank.manifest.Key("model", {}), {"data.bin": staging / "file"}, {})
    """
    folders = killed_folders(work)
    assert len(folders) == 3 and all(os.listdir(folder / "staging") for folder in folders)
    for folder in folders:
        shutil.copytree(folder, copy := Path(f"copy{folder}"))
        put(folder)
        Tank(copy).gc()
        assert (os.listdir(folder / "staging"), os.listdir(copy / "staging"), partial_files(copy)) == ([], [], [])


def test_only_abandoned_files_of_ours_are_cleared(cache):
    put(cache, one_bin=b"1")
    Tank().keygen()
    (folder := Path("remote/blobs/ab")).mkdir(parents=True)
    kept = [temporary_name(folder / "live"), folder / f".{'a' * 32}.partial", folder / "notes.partial"]
    old = folder / f".{'b' * 32}.partial"
    for path, hours in itertools.zip_longest([old, *reversed(kept)], (2, 2), fillvalue=0):
        path.touch()
        os.utime(path, (0, time.time() - hours * 3600))
    Tank().push("remote")
    assert set(folder.iterdir()) == set(kept)
