"""What a user would write without this package: NUTS in NumPyro, on a permanent written by hand in JAX."""

import itertools
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value
from scipy.special import logit


@cache
def _layers(size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For the subsets of each size: each one's parents in the layer below, and the columns that they lack."""
    layers, below = [], {(): 0}
    for count in range(1, size + 1):
        sets = list(itertools.combinations(range(size), count))
        layers.append((np.array([[below[s[:i] + s[i + 1 :]] for i in range(count)] for s in sets]), np.array(sets)))
        below = {s: place for place, s in enumerate(sets)}
    return layers


def by_subsets(logits: jax.Array) -> jax.Array:
    """Log permanents of (K, K, groups), by the subset recursion on rescaled weights."""
    rows = jax.lax.stop_gradient(logits.max(1, keepdims=True))
    columns = jax.lax.stop_gradient((logits - rows).max(0, keepdims=True))
    table = jnp.ones((1, logits.shape[2]))
    for weights, (parents, lacking) in zip(jnp.exp(logits - rows - columns), _layers(len(logits)), strict=True):
        table = (table[parents] * weights[lacking]).sum(1)
    return jnp.log(table[0] + 1e-300) + rows.sum((0, 1)) + columns.sum((0, 1))


def by_enumeration(logits: jax.Array) -> jax.Array:
    size = len(logits)
    orders = np.eye(size)[list(itertools.permutations(range(size)))].reshape(-1, size * size)
    return jax.nn.logsumexp(orders @ logits.reshape(size * size, -1), 0)


def by_poisson_binomial(logits: jax.Array, counts: jax.Array) -> jax.Array:
    """The log probability that each group's Bernoulli draws, of `logits` (K, groups), add up to its count."""

    def add(table: jax.Array, chance: jax.Array) -> tuple[jax.Array, None]:
        return table * (1 - chance) + jnp.roll(table, 1, 0) * chance, None

    empty = jnp.zeros((len(logits) + 1, len(counts))).at[0].set(1)
    table = jax.lax.scan(add, empty, jax.nn.sigmoid(logits))[0]
    return jnp.log(table[counts, jnp.arange(len(counts))] + 1e-300)


def nuts(x: np.ndarray, y: np.ndarray, size: int, case: str, form: str, draws: int, seed: int) -> dict:
    """One chain, with the priors of ShuffledRegression, started from the regression of the groups' means."""
    centre, spread = x.mean(0), x.std(0)
    inputs, outputs = (x - centre).reshape(-1, size, x.shape[1]).swapaxes(0, 1), y.reshape(-1, size).T
    level, unit, means = y.mean(), y.std(), outputs.mean(0)
    if case == "poisson":
        level, unit, means = np.log(level), 1.0, np.log(means + 0.1)
    elif case == "bernoulli":
        level, unit, means = logit(level), 1.0, logit((size * means + 0.5) / (size + 1))

    def model(inputs: jax.Array, outputs: jax.Array) -> None:
        prior = dist.Laplace(jnp.zeros(len(spread)), 1.0) if case == "laplace" else dist.Normal(0, 2.5 * unit / spread)
        eta = inputs @ numpyro.sample("coef", prior) + numpyro.sample("level", dist.Normal(level, 2.5 * unit))
        if form == "poisson_binomial":
            numpyro.factor("y", by_poisson_binomial(eta, outputs.sum(0).astype(int)).sum())
            return
        if case == "poisson":
            logits = eta[:, None] * outputs - jnp.exp(eta)[:, None]
        else:
            logits = dist.Normal(eta[:, None], numpyro.sample("sigma", dist.Exponential(1 / unit))).log_prob(outputs)
        permanent = {"subsets": by_subsets, "enumeration": by_enumeration}[form]
        numpyro.factor("y", permanent(logits).sum())

    start = {"coef": np.linalg.lstsq(inputs.mean(0), means - means.mean())[0], "level": level, "sigma": unit / 2}
    sampler = MCMC(
        NUTS(model, dense_mass=True, step_size=0.01, init_strategy=init_to_value(values=start)),
        num_warmup=300,
        num_samples=draws,
        progress_bar=False,
    )
    sampler.run(jax.random.key(seed), inputs, outputs)
    found = {name: np.asarray(value) for name, value in sampler.get_samples(group_by_chain=True).items()}
    found["intercept"] = found.pop("level") - found["coef"] @ centre
    return found
