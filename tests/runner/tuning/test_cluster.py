"""These tests use a real cluster of worker processes on the loopback interface."""

import os
import signal
import threading
import time
from pathlib import Path

import distributed
import pytest

import runner
import tank
from runner.api.autotuning import tune_model
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from tests.support import tankrun


@pytest.fixture
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=True, silence_logs=50, **settings
    ) as local_cluster:
        yield local_cluster


def kill_the_first_to_work(cluster, killed):
    while not (busy := [worker for worker in list(cluster.scheduler.workers.values()) if worker.processing]):
        time.sleep(0.01)
    killed.append(busy[0].address)
    os.kill(busy[0].pid, signal.SIGKILL)


def test_a_killed_worker_costs_its_trial_and_the_rest_build_named_models(cluster, norm, capfd, compiles):
    killed, address = [], cluster.scheduler_address
    threading.Thread(target=kill_the_first_to_work, args=(cluster, killed), daemon=True).start()
    options = options_from_keywords({"scheduler": address, "threads": 2})
    model, result = tune_model(norm[0], Arguments(norm[1:]), options, 3600)
    (site,) = result.sites
    assert killed and site.trials.pop("lost") == 1 and model.verification.verified
    assert site.trials.keys() == {"timed"} and site.trials["timed"] >= site.schedules - 1

    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(4, 3)\n")
    Path("list.toml").write_text('[model.net]\nsource = "./net.py"\nclass_name = "net"\ninputs = ["2,4"]\n')
    compiles.clear()
    status, built, _ = tankrun(capfd, "tank", "build", "net", "--catalogue", "list.toml", "--scheduler", address)
    assert (status, built["verified"], compiles) == (0, True, [])
    assert tank.download_model("net")[3][0].shape == (2, 3)


def test_a_missing_scheduler_or_one_without_workers_is_reported(norm, monkeypatch):
    monkeypatch.setattr("runner.builder.cluster._CONNECT_S", 0.2)
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty:
        address = empty.scheduler_address
        with pytest.raises(runner.RunnerError, match="has no worker"):
            runner.tune(*norm, scheduler=address)
    with pytest.raises(runner.RunnerError, match="There is no Dask scheduler"):
        runner.tune(*norm, scheduler=address)
