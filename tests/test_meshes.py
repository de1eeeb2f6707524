"""Several devices and several processes give the answers of one, which are known exactly."""

import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from jobs import work

import vovkjax as vj

SCRIPT = Path(__file__).parent / "jobs" / "meshes.py"


def started(task, folder, processes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    jobs = [[str(port), str(rank)] for rank in range(processes)] if processes > 1 else [[]]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return [
        subprocess.Popen([sys.executable, SCRIPT, task, folder / str(k), *job], env=environment)
        for k, job in enumerate(jobs)
    ]


def finished(processes, seconds):
    try:
        return [process.wait(seconds) for process in processes]
    finally:
        for process in processes:
            process.kill()


def solved(folder, processes):
    assert not any(finished(started("solve", folder, processes), 1200))
    return [pickle.loads((folder / str(k)).read_bytes()) for k in range(processes)]


@pytest.fixture(scope="module")
def one_device():
    return [work.results(None)]


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return solved(tmp_path_factory.mktemp("four"), 1)


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    return solved(tmp_path_factory.mktemp("two"), 2)


@pytest.fixture(params=["one_device", "four_devices", "two_processes"])
def found(request):
    return request.getfixturevalue(request.param)[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n"),
    [("many", work.MANY), ("few", work.FEW), ("smc", work.FEW), ("online", work.STREAM)],
)
def test_posteriors(found, name, n):
    post, (mean, cov, log_z) = found[name], work.conjugate(n)
    sd, error = np.sqrt(np.diag(cov)), 4.5 / np.sqrt(post["ess"])
    assert np.abs((post["mean"] - mean) / sd).max() < error
    assert np.abs(np.log(post["sd"] / sd)).max() < error
    assert abs(post["log_z"] - log_z) < 4.5 * post["log_z_se"]


@pytest.mark.slow
def test_forecasts_and_online_loss(found):
    (mean, cov, _), X = work.conjugate(work.MANY), work.NEW["X"]
    error = np.sqrt(np.diag(X @ cov @ X.T) / found["many"]["ess"])
    assert np.all(np.abs(found["forecast"] - X @ mean) < 4.5 * error)
    # Each of about 20 moves adds a variance of up to 3 / 4096 to log Z.
    assert found["total"] == pytest.approx(
        -work.conjugate(work.STREAM)[2], abs=4.5 * (60 / 4096) ** 0.5
    )


@pytest.mark.slow
def test_gaussians_and_eta(found):
    data, few = work.rows(work.MANY), work.rows(work.FEW)
    model = sm.OLS(data["y"], data["X"])
    options = {"groups": data["unit"], "use_correction": False}
    clustered, by_row = model.fit(cov_type="cluster", cov_kwds=options), model.fit(cov_type="HC0")
    np.testing.assert_allclose(found["limit"], clustered.params, rtol=1e-7)
    np.testing.assert_allclose(found["sandwich"], clustered.cov_params(), rtol=1e-5)
    np.testing.assert_allclose(found["sandwich_sd"], clustered.bse, rtol=1e-5)
    eta = 2 / np.trace(by_row.cov_params() @ data["X"].T @ data["X"])
    assert found["eta"] == pytest.approx(eta, rel=1e-5)
    assert found["laplace"] == pytest.approx(work.conjugate(work.MANY)[2], abs=1e-5)
    assert found["tv"] < 0.01  # The prior moves the mean by 0.001 sd.
    first = sm.OLS(few["y"][: work.FEW // 2], few["X"][: work.FEW // 2]).fit()
    np.testing.assert_allclose(found["curve"], first.params, rtol=1e-6)


@pytest.mark.slow
def test_both_processes_hold_the_same_draws(two_processes):
    first, second = two_processes
    np.testing.assert_array_equal(first["many"]["mean"], second["many"]["mean"])
    assert first["no seed"] is second["no seed"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("gap", "Column 'y' has a missing value"),
        ("interact", "Processes cannot divide"),
        ("default prior", "give vj.glm an explicit one"),
        ("levels", "differ in the terms"),
        ("groups", "rows in more than one process"),
        ("model", "differ in the prior or the loss"),
        ("seed", "the same seed"),
    ],
)
def test_both_processes_refuse_together(two_processes, case, words):
    assert all(words in process[case] for process in two_processes)


@pytest.mark.slow
def test_a_process_that_dies_ends_the_other(tmp_path):
    processes = started("die", tmp_path, 2)
    while not (tmp_path / "1").exists() and all(p.poll() is None for p in processes):
        time.sleep(0.2)
    survivor, killed = finished(processes, 200)  # JAX's heartbeat gives up after 100 s.
    assert (tmp_path / "1").exists()
    assert killed == -9
    assert survivor != 0


@pytest.mark.parametrize("mesh", [4, "gpu", [], [0, 1]], ids=str)
def test_a_mesh_is_made_of_devices(mesh):
    with pytest.raises(ValueError, match="list of devices"):
        vj.fit(work.regression, work.rows(work.FEW), mesh=mesh)


def test_a_list_of_one_device_is_a_mesh():
    post = vj.fit(work.regression, work.rows(work.FEW), mesh=jax.devices()[:1], seed=0)
    (mean, cov, _), found = work.conjugate(work.FEW), work.described(post)
    assert np.all(np.abs(found["mean"] - mean) < 4.5 * np.sqrt(np.diag(cov) / found["ess"]))
