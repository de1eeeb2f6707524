"""Each sampler as a function from a seed to draws (site -> chain × draw × …)."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model

import vovkjax as vj

ESS = 4000
CORES = os.cpu_count()


def ours(problem):
    options = {"loss": problem.loss, "eta": problem.eta, "ess": ESS, "progress": False}
    return lambda seed: vj.fit(problem.model, problem.data, seed=seed, **options).draws


def ours_by_formula(problem):
    X = problem.data["X"]
    frame = pd.DataFrame({f"x{j}": X[:, j] for j in range(1, X.shape[1])})
    prior = dist.Normal(0, problem.data.get("scale", 1.0))
    model = vj.glm("y ~ " + " + ".join(frame), "logistic", prior=prior)
    frame["y"] = problem.data["y"]
    options = {"loss": problem.loss, "eta": problem.eta, "ess": ESS, "progress": False}
    return lambda seed: vj.fit(model, frame, seed=seed, **options).draws


def _potential(problem):
    model = problem.peer_model or problem.model
    return initialize_model(jax.random.key(0), model, model_kwargs=problem.data)


def _nuts_chain(info, warmup, draws, dense=True):
    start, step = hmc(info.potential_fn, algo="NUTS")

    def chain(key):
        state = start(info.param_info.z, warmup, dense_mass=dense, rng_key=key)
        advance = lambda state, _: (state := step(state), state.z)  # noqa: E731
        z = jax.lax.scan(advance, state, length=warmup + draws)[1]
        return jax.vmap(info.postprocess_fn)(jax.tree.map(lambda x: x[warmup:], z))

    return chain


def _ahead(whole):
    """A function of a key, compiled now, as a function of a seed."""
    with jax.default_matmul_precision("highest"):
        program = jax.jit(whole).lower(jax.random.key(0)).compile()
    return lambda seed: jax.device_get(program(jax.random.key(seed)))


def numpyro_vectorised(problem, chains):
    """Dense NUTS with its chains in lockstep."""
    info = _potential(problem)

    def prepare(warmup, draws):
        chain = jax.vmap(_nuts_chain(info, warmup, draws))
        return _ahead(lambda key: chain(jax.random.split(key, chains)))

    return prepare


def blackjax_chees(problem, chains):
    """BlackJAX's ChEES adaptation, and the jittered HMC that it tunes."""
    import blackjax
    import optax

    info = _potential(problem)

    def log_density(z):
        return -info.potential_fn(z)

    def whole(warmup, draws, key):
        keys = jax.random.split(key, 3)
        starts = jax.tree.map(
            lambda z: 0.01 * jax.random.normal(keys[0], (chains, *z.shape)), info.param_info.z
        )
        adaptation = blackjax.chees_adaptation(log_density, chains)
        (states, tuned), _ = adaptation.run(keys[1], starts, 1e-3, optax.adam(0.05), warmup)
        step = jax.vmap(blackjax.dhmc(log_density, **tuned).step)
        advance = lambda states, keys: (states := step(keys, states)[0], states.position)  # noqa: E731
        z = jax.lax.scan(advance, states, jax.random.split(keys[2], (draws, chains)))[1]
        return jax.vmap(jax.vmap(info.postprocess_fn), 1)(z)

    return lambda warmup, draws: _ahead(lambda key: whole(warmup, draws, key))


def numpyro_nuts(problem, dense=True):
    """NUTS in float32, its whole run compiled as one program, with a chain per core."""
    info = _potential(problem)

    def compiled(warmup, draws):
        return jax.jit(_nuts_chain(info, warmup, draws, dense)).lower(jax.random.key(0)).compile()

    def prepare(warmup, draws):
        program = compiled(warmup, draws)

        def run(seed):
            keys = list(jax.random.split(jax.random.key(seed), CORES))
            with ThreadPoolExecutor(CORES) as pool:
                chains = list(pool.map(lambda key: jax.device_get(program(key)), keys))
            return jax.tree.map(lambda *parts: np.stack(parts), *chains)

        return run

    return prepare


def nutpie_low_rank(problem):
    """nutpie with low-rank adaptation, on PyMC's float64 Numba gradient, with a chain per core."""
    import nutpie
    import pymc

    from benchmarks import pymc_models

    with pymc.Model() as model:
        getattr(pymc_models, (problem.peer_model or problem.model).__name__)(**problem.data)
    compiled = nutpie.compile_pymc_model(model)
    names = [variable.name for variable in model.free_RVs + model.deterministics]

    def prepare(warmup, draws):
        def run(seed):
            trace = nutpie.sample(
                compiled,
                draws=draws,
                tune=warmup,
                chains=CORES,
                cores=CORES,
                seed=seed,
                progress_bar=False,
                save_warmup=False,
                low_rank_modified_mass_matrix=True,
            )
            return {name: trace.posterior[name].values for name in names}

        return run

    return prepare
