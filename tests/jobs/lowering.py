"""``python lowering.py OUTPUT``: use the library as if on a TPU, and export what it compiles.

CPU device 1 plays the TPU, and device 0 its host.
"""

import functools
import inspect
import json
import sys
from pathlib import Path

import jax
from jax._src import compiler

jax.config.update("jax_num_cpu_devices", 3)
jax.config.update("jax_enable_compilation_cache", False)
import blackjax  # noqa: E402, F401  (Other libraries keep the real jit.)
import numpyro  # noqa: E402

HOST, *CHIPS = jax.devices()
jax.config.update("jax_default_device", CHIPS[0])
report = {"exported": {}, "on_chip": 0, "float64_on_chip": [], "rounded": []}
real_jit, real_compile = jax.jit, compiler.compile_or_get_cached


def watched_compile(backend, module, *arguments, **options):
    """This also sees the operations that run outside any program of ours."""
    given = inspect.signature(real_compile).bind(backend, module, *arguments, **options).arguments
    if given["executable_devices"][0] is not HOST:
        report["on_chip"] += 1
        if "f64" in str(module):
            report["float64_on_chip"].append(str(module)[:300])
    return real_compile(backend, module, *arguments, **options)


def export(compiled, name, result, arguments):
    on_chip = any(HOST not in leaf.devices() for leaf in jax.tree.leaves(result))
    for platform in ["cuda", "tpu"][: 1 + on_chip]:
        text = jax.export.export(compiled, platforms=[platform])(*arguments).mlir_module()
        if platform == "tpu" and "f64" in text:
            report["float64_on_chip"].append(name)
        products = [line for line in text.splitlines() if "dot_general" in line and "f32" in line]
        report["rounded"] += [name for line in products if "HIGHEST" not in line]
        report["exported"].setdefault(platform, []).append(name)


def watched_jit(fn, **options):
    options.pop("donate_argnums", None)
    compiled, seen = real_jit(fn, **options), set()

    @functools.wraps(fn)
    def call(*arguments, **named):
        result = compiled(*arguments, **named)
        leaves = jax.tree.leaves((arguments, result))
        key = tuple(str(getattr(leaf, "dtype", "")) for leaf in leaves)
        if key not in seen and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            seen.add(key)
            export(compiled, getattr(fn, "__qualname__", str(fn)), result, arguments)
        return result

    return call


jax.jit, compiler.compile_or_get_cached = watched_jit, watched_compile

import numpy as np  # noqa: E402
import numpyro.distributions as dist  # noqa: E402
import work  # noqa: E402

import vovkjax as vj  # noqa: E402
from vovkjax.target import devices  # noqa: E402

devices.platform = lambda: "tpu"


def hierarchy(g, y=None):
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    effects = numpyro.sample("a", dist.Normal(0, tau).expand([320]).to_event(1))
    numpyro.sample("y", dist.Normal(effects[g]), obs=y)


data = work.rows(work.FEW)
frame = {"x": data["X"][:, 1], "y": (data["y"] > 1).astype(int)}
logistic = vj.glm("y ~ x", "logistic", prior=dist.Normal(0, 2))
posts = [vj.fit(work.regression, data, sampler=name, seed=0) for name in ("hmc", "nuts", "smc")]
posts.append(vj.fit(work.regression, work.rows(work.MANY), mesh=CHIPS, seed=0))
report["posteriors"] = [
    {k: np.array(v).tolist() for k, v in work.described(p).items()} for p in posts
]
report["precision"] = posts[0].diagnostics.precision
groups, rng = np.arange(3200) % 320, np.random.default_rng(0)
y = rng.standard_normal(320)[groups] + rng.standard_normal(3200)
vj.fit(hierarchy, {"g": groups, "y": y}, seed=0)
brier = vj.fit(logistic, frame, loss="brier", seed=0)
repr(vj.laplace.check(brier))
brier.to_arviz(log_likelihood=True)
vj.calibrate(work.regression, data, method="safebayes", etas=[0.5, 1], seed=0)
counts = vj.fit(vj.glm("y ~ x", "poisson"), frame, seed=0)
for post, new in [(posts[0], data), (brier, frame), (counts, frame)]:
    forecast = post.predict(new)
    forecast.interval(0.9), forecast.sample(2, seed=0), forecast.cdf(new["y"]), forecast.variance
    for loss in ("log", "brier", "crps"):
        forecast.score(new["y"], loss)
other = vj.fit(logistic, frame, loss="brier", eta=brier.eta, seed=1)
vj.combine([brier, other]).predict(frame).log_prob(frame["y"])
learner = vj.Aggregator(logistic, loss="brier", particles=512, seed=0)
learner.run(frame).regret()
learner.predict({"x": [0.0]}).prob  # noqa: B018
vj.Experts(loss="squared_error").run(data["X"], data["y"])
vj.certify(logistic, frame, loss="zero_one", seed=0).predict(frame).prob  # noqa: B018
vj.erm(logistic, frame), vj.aha(logistic, frame, seed=0).predict(frame).prob
Path(sys.argv[1]).write_text(json.dumps(report))
