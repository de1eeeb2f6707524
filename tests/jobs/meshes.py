"""``python meshes.py TASK OUTPUT [PORT RANK]``: one process with four devices, or one of two."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

import jax

task, output, *job = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2 if job else 4)
if job:
    address, rank = f"127.0.0.1:{job[0]}", int(job[1])
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

import numpy as np  # noqa: E402
import numpyro.distributions as dist  # noqa: E402
import pandas as pd  # noqa: E402
import work  # noqa: E402

import vovkjax as vj  # noqa: E402

mesh = jax.make_mesh((2, 2), ("a", "b"))


def own(data):
    cut = len(data["y"]) // 9 * 3
    return {name: column[cut:] if rank else column[:cut] for name, column in data.items()}


def message(model, data, **options):
    try:
        vj.fit(model, data, mesh=mesh, **options)
    except (ValueError, RuntimeError) as error:
        return str(error)


def refusals():
    data = own(work.rows(work.FEW))
    frame = pd.DataFrame(
        {"y": data["y"], "g": np.resize(list("abc" if rank else "ab"), len(data["y"]))}
    )
    fixed = {"beta": dist.Normal(), "sigma": 1.0}
    return {
        "gap": message(work.regression, data | {"y": data["y"] * (np.nan if rank else 1)}),
        "interact": message(work.centring, data),
        "default prior": message(vj.glm("y ~ g", "normal"), frame),
        "levels": message(vj.glm("y ~ g", "normal", prior=fixed), frame),
        "groups": message(vj.Model(work.regression, groups="u"), data | {"u": data["unit"] % 5}),
        "model": message(lambda X, y: work.regression((1 + rank) * X, y), data),
        "seed": message(work.regression, data, seed=rank),
        "no seed": message(work.regression, data),
    }


def solve():
    found = work.results(mesh, own) if job else work.results(mesh)
    return found | refusals() if job else found


def die():
    data = own(work.rows(work.MANY))
    vj.fit(work.regression, data, mesh=mesh, seed=0)
    Path(output).touch()
    if rank:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        vj.fit(work.regression, data, mesh=mesh, seed=0)


Path(output).write_bytes(pickle.dumps({"solve": solve, "die": die}[task]()))
