"""One fit of German credit as a user would first run it. ``run.py`` times the whole process."""

import sys

import jax

from benchmarks.published import german_credit, logistic

data = german_credit()
if sys.argv[1] == "numpyro":
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(logistic, dense_mass=True)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), **data)
    jax.block_until_ready(mcmc.get_samples())
else:
    import vovkjax as vj

    model = logistic
    if sys.argv[1] == "glm":
        import numpyro.distributions as dist
        import pandas as pd

        data = pd.DataFrame(data["X"][:, 1:]).add_prefix("x").assign(y=data["y"])
        model = vj.glm("y ~ " + " + ".join(data.columns[:-1]), "logistic", prior=dist.Normal())
    vj.fit(model, data, ess=4000, seed=0)
