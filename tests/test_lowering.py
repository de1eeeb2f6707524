"""Every compiled program lowers for CUDA, and those that a TPU would run hold no float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import work

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    output, script = tmp_path_factory.mktemp("lowered") / "report", "jobs/lowering.py"
    command = [sys.executable, Path(__file__).parent / script, output]
    subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    return json.loads(output.read_text())


def test_programs_lower(report):
    """The script fails at the first program that does not. This shows that it saw them."""
    assert len(report["exported"]["cuda"]) > 50
    assert len(report["exported"]["tpu"]) > 8


def test_the_tpu_samples_and_sees_no_float64(report):
    assert report["precision"] == "float32"
    assert report["on_chip"] > 8
    assert report["float64_on_chip"] == []


def test_no_product_is_rounded_to_tf32_or_bfloat16(report):
    assert report["rounded"] == []


def test_an_accelerators_settings_give_the_right_posterior(report):
    sizes = [work.FEW] * 3 + [work.MANY]
    for post, n in zip(report["posteriors"], sizes, strict=True):
        mean, cov, _ = work.conjugate(n)
        assert np.all(np.abs(post["mean"] - mean) < 4.5 * np.sqrt(np.diag(cov) / post["ess"]))
