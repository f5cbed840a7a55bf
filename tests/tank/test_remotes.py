"""Tests which entries are accepted from a remote, and what happens when a remote is unreachable."""

import json
import shutil
import socket
from itertools import repeat
from pathlib import Path

import pytest

from tank import Tank, TankError, TankWarning, download_model, remote
from tests.support import tankrun
from tests.tank.entries import put, put_named, stored


def program(**options):
    return Path(download_model("net", local_tank_cache="local", **options)[0]).read_bytes()


@pytest.fixture
def key(server):
    put_named("source")
    key = Tank("source").keygen().public_key
    Tank("source").push(server.folder)
    return key


def edit_records(folder, change):
    for path in folder.glob("entries/*/*.json"):
        document = json.loads(path.read_text())
        change(document["records"][0])
        path.write_text(json.dumps(document))


def test_a_trusted_key_or_a_trusted_remote_lets_an_entry_in(url, key, tmp_path):
    assert program(tank_url=url, trusted_key=key) == b"module {}"
    assert program(tank_url=url, trusted_key=tmp_path / "config/tankrun/signing.key.pub", force_update_tank=True)
    assert program(tank_url=url, trust_remote=True, force_update_tank=True)
    assert {entry.origin for entry in Tank("local").ls().entries} == {url}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.update(signature=None), "they are not signed"),
        (lambda record: record["signature"].update(value="00" * 64), "their signature is not valid"),
        (lambda record: record["signature"].update(value="?", public_key="\x1b"), "their signature is not valid"),
        (lambda record: record["manifest"]["metadata"].update(function="other"), "their signature is not valid"),
    ],
)
def test_an_entry_without_a_good_signature_is_skipped(change, cause, server, key):
    edit_records(server.folder, change)
    skipped = pytest.warns(TankWarning, match=f"{cause}(.|\n)*--trusted_key.*--trust_remote")
    with skipped, pytest.raises(TankError, match="tankrun tank build net"):
        program(tank_url=server.url, trusted_key=key)
    assert not Path("local/blobs").exists()


def test_a_strangers_key_is_named_and_a_variable_or_the_host_cannot_grant_trust(server, key, monkeypatch):
    monkeypatch.setenv("TANKRUN_TANK_URL", server.url)
    monkeypatch.setenv("TANKRUN_TRUSTED_KEY", key)
    monkeypatch.setattr("sys.argv", ["host.py", "--trust_remote"])
    with pytest.warns(TankWarning, match=f"signed by {key}"), pytest.raises(TankError, match="No tank has"):
        program(trust_remote=True)
    assert program(trusted_key=key)


def test_a_signed_entry_under_another_name_is_refused(server, key):
    other = put_named("source", "other", b"module { other }")
    Tank("source").push(server.folder)
    own = put_named("scratch").key
    shutil.copy(server.folder / f"entries/{other.key.address}.json", server.folder / f"entries/{own.address}.json")
    with pytest.warns(TankWarning, match="under another key"), pytest.raises(TankError, match="No tank has"):
        program(tank_url=server.url, trusted_key=key)


@pytest.mark.parametrize("name", ["../../escape", "/escape", "a\\b", "manifest.json", "con.txt"])
def test_a_hostile_file_name_is_refused_even_from_a_trusted_remote(name, server, key, tmp_path):
    def rename(record):
        record["signature"], files = None, record["manifest"]["files"]
        files.update({name: files.pop("program.mlir")} if files else {})

    edit_records(server.folder, rename)
    with pytest.warns(TankWarning, match="not a plain file name"), pytest.raises(TankError, match="No tank has"):
        program(tank_url=server.url, trust_remote=True)
    assert not list(tmp_path.rglob("escape"))


def test_a_name_is_refreshed_unless_that_is_turned_off(server, key):
    options = {"tank_url": server.url, "trusted_key": key}
    program(**options)
    put_named("source", program=b"module { new }")
    Tank("source").push(server.folder)
    server.requests.clear()
    assert program(**options, update_tank=False) == program(**options, offline=True) == b"module {}"
    assert server.requests == []
    assert program(**options) == b"module { new }"
    server.requests.clear()
    program(**options)
    assert len(server.requests) == 1
    program(**options, force_update_tank=True)
    assert sum("blobs/" in name for _, name, _ in server.requests) == 2


def test_a_refresh_that_fails_and_an_older_remote_leave_the_local_name(server, key):
    program(tank_url=server.url, trusted_key=key)
    put_named("source", program=b"module { new }")
    Tank("source").push(server.folder)
    server.fail("blobs/", repeat(404))
    with pytest.warns(TankWarning, match="lacks the content"):
        assert program(tank_url=server.url, trusted_key=key) == b"module {}"
    put_named("local", program=b"module { mine }")
    assert program(tank_url=server.folder, trusted_key=key) == b"module { mine }"


@pytest.mark.parametrize("fault", ["silent", "drip", "endless", 503])
def test_an_unusable_remote_costs_one_warning_and_then_the_next_serves(fault, url, server, key, monkeypatch):
    monkeypatch.setattr(remote, "DEADLINE_S", 1.0)
    server.fail("", repeat(fault))
    with pytest.warns(TankWarning, match=f"{url} cannot be used") as warnings:
        assert program(tank_url=[url, server.folder], trusted_key=key) == program(tank_url=url) == b"module {}"
    assert [warning.category for warning in warnings].count(TankWarning) == 1


def test_a_closed_port_and_a_missing_folder_are_warnings():
    put_named("local")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{closed.getsockname()[1]}", "no folder"):
            with pytest.warns(TankWarning, match="connection failed|no such folder"):
                assert program(tank_url=url)


def test_a_prefix_is_a_folder_under_the_root_and_a_wrong_one_is_an_error(url, server, monkeypatch):
    put_named("source")
    with pytest.warns(TankWarning, match="unsigned, because there is no signing key"):
        Tank("source", tank_prefix="nightly/1").push(server.folder)
    for root in (url, server.folder):
        with pytest.raises(TankError, match=r"no tank at .*nightly/2.\nCheck --amdshark_prefix"):
            program(tank_url=root, amdshark_prefix="nightly/2")
    with pytest.raises(TankError, match="must be a folder's name"):
        program(tank_url=url, amdshark_prefix="../up")
    monkeypatch.setattr("runner.parser.args.amdshark_prefix", "nightly/1")
    assert program(tank_url=url, trust_remote=True)


def test_credentials_are_sent_and_never_shown_or_stored(server, key, monkeypatch, tmp_path):
    server.token, url = "secret-token", f"{server.url}?signature=secret-query"
    (failure,) = Tank("local", trusted_key=key).pull(url.replace("//", "//me:secret-word@")).failures
    assert "401" in failure and "TANKRUN_TANK_TOKEN" in failure and "secret" not in failure
    monkeypatch.setenv("TANKRUN_TANK_TOKEN", server.token)
    assert program(tank_url=url, trusted_key=key)
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "local").rglob("*") if path.is_file())


def test_a_newer_format_is_refused_by_name(server, key):
    for path in server.folder.rglob("*.json"):
        path.write_text('{"format": 2}')
    with pytest.raises(TankError, match=r"has format 2.*\nUpgrade"):
        Tank("source").push(server.folder)
    put_named("local")
    with pytest.warns(TankWarning, match=r"has format 2.* Upgrade"):
        assert program(tank_url=server.url)


def test_a_bucket_that_answers_403_for_what_it_lacks_still_serves(url, server, key):
    server.missing = 403
    assert program(tank_url=url, trusted_key=key)


def test_one_damaged_entry_does_not_keep_the_others_from_being_pulled(server, key):
    blob = put("source", "damaged", data_bin=b"data").files["data.bin"]
    Tank("source").push(server.folder)
    (server.folder / blob.address).unlink()
    (failure,) = Tank("local", trusted_key=key).pull(server.url).failures
    assert ("The entry model/" in failure, list(stored("local"))) == (True, ["net"])


@pytest.mark.parametrize("how", ["folder", 404, 403])
def test_a_pull_from_half_a_remote_names_what_is_lost_and_brings_the_rest(how, url, server, key, capfd):
    lost = [put("source", name, data_bin=name.encode()) for name in ("no index", "no blob", "damaged index")]
    put("source", "whole", data_bin=b"whole")
    Tank("source").push(server.folder)
    (portable,) = server.folder.glob("entries/portable/*")
    for path in (portable, f"entries/{lost[0].key.address}.json", lost[1].files["data.bin"].address):
        (server.folder / path).unlink()
    (server.folder / f"entries/{lost[2].key.address}.json").write_text("{")
    server.missing, place = how, server.folder if how == "folder" else url
    status, result, said = tankrun(capfd, "tank", "pull", place, "--trusted_key", key, "--cache_dir", "local")
    assert (status, len(result["failures"]), list(stored("local"))) == (1, 4, ["whole"])
    assert all(digest[:12] in said for digest in (portable.stem, *(manifest.key.digest for manifest in lost)))
    assert portable.name in Tank("local", trusted_key=key).pull(place, "net").failures[0]
    Tank("source").push(server.folder)
    assert Tank("local", trusted_key=key).pull(place).failures == ()


@pytest.mark.parametrize("how", ["folder", 404, 403])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text('{"format": 1}')])
def test_a_pull_fails_where_the_index_of_keys_is_lost_and_a_build_is_still_served(how, damage, server, key):
    damage(server.folder / "entries.json")
    server.missing, place = how, server.folder if how == "folder" else server.url
    for names in ((), ("net",)):
        (failure,) = Tank("pulled", trusted_key=key).pull(place, *names).failures
        assert "entries.json" in failure
    assert list(stored("pulled")) == ["net"]
    assert program(tank_url=place, trusted_key=key)


def test_a_pull_keeps_a_newer_build_of_ones_own_and_a_newer_untrusted_one_is_told_of(server, key):
    put_named("local", program=b"module { mine }")
    with pytest.warns(TankWarning, match="net was built here after"):
        assert Tank("local", trusted_key=key).pull(server.url, "net").failures == ()
    assert program() == b"module { mine }"
    Tank("local", signing_key=Tank().keygen("other.key").path).push(server.folder)
    with pytest.warns(TankWarning, match="which is not trusted"):
        download_model("net", tank_url=server.url, trusted_key=key)


def test_a_pull_by_name_brings_what_it_links_to_and_nothing_else(server, key):
    put("source", "other", data_bin=b"other")
    Tank("source").push(server.folder)
    result = Tank("local", trusted_key=key).pull(server.url, "NET", "typo")
    assert (list(stored("local")), len(result.failures)) == (["net"], 1)
    assert "tankrun tank build typo" in result.failures[0]
