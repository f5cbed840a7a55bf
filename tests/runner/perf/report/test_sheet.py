import csv
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runner
from runner.cli.main import main
from runner.perf.report import sheet
from tests.results import benchmark, steady
from tests.support import python, tankrun

TABLE = Path("bench_results.csv")
RESULT = benchmark(steady(2.5), steady(5))


def rows(encoding="utf-8", delimiter=","):
    return list(csv.DictReader(io.StringIO(TABLE.read_bytes().decode(encoding), newline=""), delimiter=delimiter))


def test_the_columns_begin_as_sharks_did():
    sheet.append(TABLE, RESULT)
    assert TABLE.read_text().startswith(
        "model,batch_size,engine,dialect,device,shape_type,data_type,iter/sec,ms/iter,vs. PyTorch/TF,iterations,"
        "param_count,tags,notes,datetime,host_memory_mb,device_memory_mb,measured_host_memory_mb,"
        "measured_device_memory_mb,"
    )
    ours, eager = rows()
    assert (ours["engine"], ours["vs. PyTorch/TF"], eager["vs. PyTorch/TF"]) == ("tankrun", "2.00x faster", "baseline")
    assert (float(ours["ms/iter"]), float(ours["iter/sec"])) == pytest.approx((2.5, 400), rel=0.01)


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", "@SUM(A1)", " =1", "\t=1", "a;=1", 'a,"=1', "a\n=1"])
def test_a_name_is_never_a_formula(name):
    sheet.append(TABLE, benchmark(model=name))
    assert len(rows()) == 1
    for delimiter in ",;\t":
        cells = TABLE.read_text().splitlines()[1].split(delimiter)
        assert not any(cell.lstrip('" ').startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    ("encoding", "delimiter", "old"),
    [
        ("utf-8-sig", ",", "model,engine,ms/iter\r\nold,eager,1.5\r\n"),
        ("utf-8", ",", "ms/iter,mine,engine,model\n1.5,keep,eager,old"),
        ("cp1252", ";", "model;engine;ms/iter\r\ncafé;eager;1,5\r\n"),
        ("utf-16", "\t", "model\tengine\tms/iter\r\nold\teager\t1.5\r\n"),
    ],
)
def test_a_table_that_a_spreadsheet_saved_grows_in_its_own_format(encoding, delimiter, old):
    TABLE.write_bytes(old.encode(encoding))
    with pytest.warns(runner.RunnerWarning, match="no column for batch_size"):
        sheet.append(sheet.checked(TABLE), RESULT)
    assert TABLE.read_bytes().startswith(old.encode(encoding))
    first, ours, _ = rows(encoding, delimiter)
    assert (ours["model"], ours["engine"], ours["ms/iter"][:2]) == ("net", "tankrun", f"2{first['ms/iter'][1]}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name,price\n", "no column `engine`"),
        (b"PK\x03\x04..", "workbook"),
        (b'model,engine,ms/iter\n"a', "end of data"),
    ],
)
def test_another_file_is_refused_before_any_build_and_left_alone(content, cause, capfd, compiles):
    TABLE.write_bytes(content)
    status, _, err = tankrun(capfd, "bench", "minilm-l6", "--random-weights")
    assert (status, cause in err, compiles, TABLE.read_bytes()) == (2, True, [], content)


def test_rows_go_to_another_file_if_the_table_was_spoilt_during_the_run():
    TABLE.write_text("name,price\n")
    with pytest.warns(runner.RunnerWarning, match="The rows are in"):
        sheet.append_or_divert(TABLE, RESULT)
    assert [len(path.read_text().splitlines()) for path in sorted(Path().glob("*.csv"))] == [3, 1]


def test_a_full_disk_leaves_the_table_as_it_was():
    sheet.append(TABLE, RESULT)
    before = TABLE.read_bytes()
    script = """
        import resource, signal, sys, pathlib, tank
        from runner.perf.report import sheet
        from tests.results import benchmark
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
        try:
            sheet.append(pathlib.Path(sheet.NAME), benchmark())
        except tank.TankError as error:
            print(error)
    """
    assert "too large" in python(script, len(before) + 20, PYTHONPATH=str(Path(__file__).parents[4]))
    assert TABLE.read_bytes() == before


def test_writers_at_once_share_one_header():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: sheet.append(TABLE, RESULT), range(32)))
    assert [row["engine"] for row in rows()] == ["tankrun", "eager"] * 32


@pytest.mark.parametrize("flag", ["--json", "--report", "--trace-file"])
def test_no_other_output_may_replace_the_table(flag, capfd):
    sheet.append(TABLE, RESULT)
    assert main(["bench", "minilm-l6", "--random-weights", flag, f"./{TABLE}"]) == 2
    assert "would both write" in capfd.readouterr().err and len(rows()) == 2
