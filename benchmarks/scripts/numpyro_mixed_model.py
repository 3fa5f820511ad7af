"""Sample a regression with an intercept for each group, in two chains."""

import jax
import numpy as np
import numpyro
from numpyro.distributions import HalfNormal, Normal
from numpyro.infer import MCMC, NUTS, Predictive


def model(x, group, y=None):
    spread, noise = numpyro.sample("spread", HalfNormal()), numpyro.sample("noise", HalfNormal())
    intercepts = numpyro.sample("intercepts", Normal(0, spread).expand([40]))
    slopes = numpyro.sample("slopes", Normal().expand([x.shape[1]]))
    numpyro.sample("y", Normal(intercepts[group] + x @ slopes, noise), obs=y)


rng = np.random.default_rng(0)
x, group = rng.normal(size=(4000, 6)), rng.integers(40, size=4000)
y = rng.normal(size=40)[group] + x @ np.arange(6) + rng.normal(size=4000)
mcmc = MCMC(
    NUTS(model),
    num_warmup=500,
    num_samples=1000,
    num_chains=2,
    chain_method="sequential",
    progress_bar=False,
)
mcmc.run(jax.random.key(0), x, group, y)
predicted = Predictive(model, mcmc.get_samples())(jax.random.key(1), x[:100], group[:100])["y"]
print(mcmc.get_samples()["slopes"].mean(0).round(1), predicted.shape)
