"""Files are replaced atomically, hold any label, and are refused with a reason when bad."""

import datetime as dt
import errno
import os
import signal
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import h5netcdf
import numpy as np
import pandas as pd
import pytest
import xarray

import vovkjax as vj
from vovkjax.results.storage import archive

ROOT = Path(__file__).parents[1]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


@pytest.fixture
def path(tmp_path):
    learner = vj.Markov("ab", 1)
    learner.update("abba" * 100)
    learner.save(tmp_path / "old.nc")
    return tmp_path / "old.nc"


def test_labels_survive(path):
    labels = [
        *("", "a/b", "é\0", "\ud800", "$tuple", True, 2**70, -0.0, np.inf, None, b"\xff"),
        *((1, ("a", None)), {1: "a"}, {"$array": 1}, Decimal("1.10"), Fraction(1, 3), UUID(int=5)),
        *(dt.date(1, 1, 1), dt.datetime(2020, 1, 1, 3), dt.time(3), dt.timedelta(1, 2, 3)),
        *(pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Asia/Tokyo"), pd.Timedelta(5)),
        *(
            pd.Period("2020Q1"),
            pd.Interval(0, 1.5),
            np.datetime64("2020-01"),
            np.timedelta64(3, "h"),
        ),
        *(
            np.array(["2020-01-01"], "M8[D]"),
            np.array(["a", "é"]),
            np.array([True]),
            np.empty((0, 2)),
        ),
    ]
    arrays = {
        name: np.full(2, k) for k, name in enumerate(["", "_", "a/b", "a.b", ".", "é ", "\0"])
    }
    archive.write(path, "labels", {"labels": labels, "arrays": arrays})
    assert repr(archive.read(path)) == repr(("labels", {"labels": labels, "arrays": arrays}))


def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch):
    before = path.read_bytes()
    with pytest.raises(vj.DataError, match="cannot be saved, because a file holds no frozenset"):
        vj.Markov([frozenset("a"), "b"], 1).save(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        vj.Markov("ab", 1).save(path.parent / "absent" / "new.nc")
    (folder := path.parent / "folder").mkdir()
    with pytest.raises(OSError, match="folder"):
        vj.Markov("ab", 1).save(folder)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        vj.Markov("ab", 1).save(path)
    assert path.read_bytes() == before and set(path.parent.iterdir()) == {path, folder}


@posix
def test_saving_keeps_a_link_and_the_permissions(path):
    path.chmod(0o600)
    (link := path.with_name("link.nc")).symlink_to(path)
    vj.Markov("abc", 1).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert vj.load(path).alphabet == ("a", "b", "c")


# The limit on a file's size stops each write part of the way through, as a full disk does.
KILLED = """
import os, resource, signal, sys
import vovkjax as vj
assert not {"xarray", "pandas", "arviz", "blackjax", "optax", "h5py"} & set(sys.modules)
learner = vj.Markov("ab", 1)
learner.update("ab" * 50_000)
vj.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
try:
    learner.save(sys.argv[1])
except OSError:
    assert os.listdir(os.path.dirname(sys.argv[1])) == ["old.nc"]
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    learner.save(sys.argv[1])
"""


@posix
@pytest.mark.slow
def test_a_full_disk_or_a_kill_while_writing_leaves_the_old_file(path):
    before = path.read_bytes()
    ended = subprocess.run([sys.executable, "-c", KILLED, path], cwd=ROOT, timeout=300)
    assert ended.returncode == -signal.SIGKILL
    assert [draft.stat().st_size for draft in path.parent.glob(".*.tmp")] == [10**6]
    assert path.read_bytes() == before and len(vj.load(path).ledger) == 400


@pytest.mark.parametrize("share", [0.001, 0.3, 0.999])
def test_truncated(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(vj.DataError, match="truncated or damaged"):
        vj.load(path)


def test_damaged(path):
    whole, losses = path.read_bytes(), vj.load(path).ledger.losses.tobytes()
    for old, new, cause in [
        (losses, losses[::-1], "'ledger/losses' has changed"),
        (b'"max_order":1', b'"max_order":2', "manifest has changed"),
    ]:
        path.write_bytes(whole.replace(old, new))
        with pytest.raises(vj.DataError, match=cause):
            vj.load(path)


def test_foreign(path):
    xarray.Dataset({"x": ("t", [1.0])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(vj.DataError, match="not saved by vovkjax.*az.from_netcdf"):
        vj.load(path)
    for content in (b"", b"x,y\n1,2\n"):
        path.write_bytes(content)
        with pytest.raises(vj.DataError, match="not a netCDF-4 file"):
            vj.load(path)
    with pytest.raises(FileNotFoundError):
        vj.load(path.with_name("absent.nc"))


def test_newer(path):
    with h5netcdf.File(path, "r+") as file:
        file.attrs["vovkjax_format"] = archive.FORMAT + 1
    with pytest.raises(vj.DataError, match="from a newer vovkjax"):
        vj.load(path)


def test_a_stored_formula_is_only_compared(path):
    trace = path.with_name("ran")
    stored = vj.glm(f"y ~ I(x + len(open({str(trace)!r}, 'w').name))", "point")
    vj.Aggregator(stored, loss="squared_error", eta=1.0).save(path)
    for model in (None, vj.glm("y ~ x", "point")):
        with pytest.raises(vj.ModelError, match="y ~ I"):
            vj.load(path, model)
    assert not trace.exists()
