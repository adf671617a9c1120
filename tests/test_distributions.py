"""Every distribution of torch and Pyro, as a prior and as a likelihood. The manual lists those that do not compile."""

import re
import warnings
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints, transforms

import pyro_shuffle as ps
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target
from pyro_shuffle.program.validation import check_support

ROWS = 6
ABSTRACT = {"Distribution", "ExponentialFamily", "TorchDistribution", "Unit"}  # Unit is that of pyro.factor


def vector(a, size=3):
    return a[..., None] * torch.linspace(-1, 1.5, size)


def root(s, size=3):
    return s * torch.eye(size) + torch.ones(size, size).tril(-1) / 4


def square(s):
    return root(s) @ root(s).T


def noise(s, size=1):
    return dist.Normal(torch.zeros(size), s).to_event(1)


def chain(kind, a, s):
    """A linear state-space model of three steps."""
    first = dist.Normal(a[..., None], s).to_event(1)
    return kind(first, torch.eye(1) / 2, noise(s), torch.eye(1), noise(s), duration=3)


def gamma_chain(a, s):
    first, rest = (dist.MultivariateNormal(loc[..., None], s * torch.eye(1)) for loc in (a, 0 * s))
    return dist.GammaGaussianHMM(dist.Gamma(2.0, s), first, torch.eye(1), rest, torch.eye(1), rest, duration=3)


def field(a, s):
    pair = dist.MultivariateNormal(torch.zeros(3, 2), scale_tril=root(s, 2))
    return dist.GaussianMRF(dist.MultivariateNormal(a[..., None], torch.eye(1)), pair, pair)


def components(a, s):
    return dist.Normal(vector(a), s)


def angles(a, s):
    return dist.SineBivariateVonMises(a, -a, s, s, weighted_correlation=0.3 + 0 * a)


def rejector(a, s):
    return dist.Rejector(dist.Normal(a, s), lambda value: -(value - a).square(), -(1 + 2 * s**2).log() / 2)


# Each takes real numbers `a`, which have the batch shape, and a positive number `s`.
MAKERS = {
    "AVFMultivariateNormal": lambda a, s: dist.AVFMultivariateNormal(vector(a), root(s), torch.zeros(2, 1, 3)),
    "AffineBeta": lambda a, s: dist.AffineBeta(a.exp(), s, -1.0, 3.0),
    "AsymmetricLaplace": lambda a, s: dist.AsymmetricLaplace(a, s, s),
    "BetaBinomial": lambda a, s: dist.BetaBinomial(a.exp(), s, 4),
    "Binomial": lambda a, s: dist.Binomial(4, logits=a),
    "Categorical": lambda a, s: dist.Categorical(logits=vector(a)),
    "CoalescentTimes": lambda a, s: dist.CoalescentTimes(torch.arange(4.0), a.exp()),
    "CoalescentTimesWithRate": lambda a, s: dist.CoalescentTimesWithRate(torch.arange(4.0), vector(a).exp()),
    "Delta": lambda a, s: dist.Delta(torch.ones(a.shape), a),
    "Dirichlet": lambda a, s: dist.Dirichlet(vector(a).exp()),
    "DirichletMultinomial": lambda a, s: dist.DirichletMultinomial(vector(a).exp(), 4),
    "DiscreteHMM": lambda a, s: dist.DiscreteHMM(vector(a), root(s), components(s, s), duration=3),
    "Empirical": lambda a, s: dist.Empirical(torch.arange(3.0).expand(*a.shape, 3), vector(a)),
    "ExpandedDistribution": lambda a, s: dist.ExpandedDistribution(dist.Normal(a, s), a.shape),
    "ExtendedBetaBinomial": lambda a, s: dist.ExtendedBetaBinomial(a.exp(), s, 4),
    "ExtendedBinomial": lambda a, s: dist.ExtendedBinomial(4, logits=a),
    "FoldedDistribution": lambda a, s: dist.FoldedDistribution(dist.Normal(a, s)),
    "GammaGaussianHMM": gamma_chain,
    "GaussianHMM": lambda a, s: chain(dist.GaussianHMM, a, s),
    "GaussianMRF": field,
    "GaussianScaleMixture": lambda a, s: dist.GaussianScaleMixture(vector(a).exp(), vector(s), vector(s).exp()),
    "GeneralizedPareto": lambda a, s: dist.GeneralizedPareto(0.0, a.exp(), s / 4),
    "GroupedNormalNormal": lambda a, s: dist.GroupedNormalNormal(vector(a, 2), s, s, torch.tensor([0, 1, 1])),
    "ImproperUniform": lambda a, s: dist.ImproperUniform(constraints.positive, a.shape, ()),
    "Independent": lambda a, s: dist.Independent(components(a, s), 1),
    "IndependentHMM": lambda a, s: dist.IndependentHMM(chain(dist.GaussianHMM, vector(a, 2), s)),
    "LKJ": lambda a, s: dist.LKJ(3, a.exp()),
    "LKJCholesky": lambda a, s: dist.LKJCholesky(3, a.exp()),
    "LKJCorrCholesky": lambda a, s: dist.LKJCorrCholesky(3, a.exp()),
    "LinearHMM": lambda a, s: chain(dist.LinearHMM, a, s),
    "LogNormalNegativeBinomial": lambda a, s: dist.LogNormalNegativeBinomial(s, a, s),
    "LogisticNormal": lambda a, s: dist.LogisticNormal(vector(a), s),
    "LowRankMultivariateNormal": lambda a, s: dist.LowRankMultivariateNormal(vector(a), root(s), vector(s).exp()),
    "MaskedDistribution": lambda a, s: dist.Normal(a, s).mask(torch.ones(a.shape, dtype=torch.bool)),
    "MaskedMixture": lambda a, s: dist.MaskedMixture(a > 0, dist.Normal(a, s), dist.Laplace(a, s)),
    "MixtureOfDiagNormals": lambda a, s: dist.MixtureOfDiagNormals(
        vector(vector(a)), vector(vector(a)).exp(), vector(a)
    ),
    "MixtureOfDiagNormalsSharedCovariance": lambda a, s: dist.MixtureOfDiagNormalsSharedCovariance(
        vector(vector(a)), vector(a).exp(), vector(a)
    ),
    "MixtureSameFamily": lambda a, s: dist.MixtureSameFamily(dist.Categorical(logits=vector(a)), components(a, s)),
    "Multinomial": lambda a, s: dist.Multinomial(4, logits=vector(a)),
    "MultivariateNormal": lambda a, s: dist.MultivariateNormal(vector(a), square(s)),
    "MultivariateStudentT": lambda a, s: dist.MultivariateStudentT(3 + s, vector(a), root(s)),
    "NanMaskedMultivariateNormal": lambda a, s: dist.NanMaskedMultivariateNormal(vector(a), square(s)),
    "NegativeBinomial": lambda a, s: dist.NegativeBinomial(s, logits=a),
    "OMTMultivariateNormal": lambda a, s: dist.OMTMultivariateNormal(vector(a), root(s)),
    "OneOneMatching": lambda a, s: dist.OneOneMatching(vector(vector(a))),
    "OneTwoMatching": lambda a, s: dist.OneTwoMatching(vector(vector(a, 4), 2)),
    "OrderedLogistic": lambda a, s: dist.OrderedLogistic(a, torch.stack([-s, 0 * s, s])),
    "Pareto": lambda a, s: dist.Pareto(1.0, 2 + a.exp()),
    "ProjectedNormal": lambda a, s: dist.ProjectedNormal(vector(a)),
    "Rejector": rejector,
    "SineBivariateVonMises": angles,
    "SineSkewed": lambda a, s: dist.SineSkewed(angles(a, s), vector(a, 2).tanh() / 3),
    "SkewLogistic": lambda a, s: dist.SkewLogistic(a, s, s),
    "SoftAsymmetricLaplace": lambda a, s: dist.SoftAsymmetricLaplace(a, s, s, s),
    "SpanningTree": lambda a, s: dist.SpanningTree(vector(a)),
    "Stable": lambda a, s: dist.Stable(1.7, 0.2, s, a),
    "StableWithLogProb": lambda a, s: dist.StableWithLogProb(1.7, 0.2, s, a),
    "StudentT": lambda a, s: dist.StudentT(2 + s, a, s),
    "TransformedDistribution": lambda a, s: dist.TransformedDistribution(
        components(a, s).to_event(1), transforms.OrderedTransform()
    ),
    "TruncatedPolyaGamma": lambda a, s: dist.TruncatedPolyaGamma(torch.ones(())),
    "Uniform": lambda a, s: dist.Uniform(a - 9, a + 9 + s),
    "VonMises3D": lambda a, s: dist.VonMises3D(vector(a + 2)),
    "Wishart": lambda a, s: dist.Wishart(torch.tensor(5.0), a.exp()[..., None, None] * square(s)),
    "ZeroInflatedDistribution": lambda a, s: dist.ZeroInflatedDistribution(dist.Poisson(a.exp()), gate=s.sigmoid()),
    "ZeroInflatedNegativeBinomial": lambda a, s: dist.ZeroInflatedNegativeBinomial(s, logits=a, gate_logits=-s),
    "ZeroInflatedPoisson": lambda a, s: dist.ZeroInflatedPoisson(a.exp(), gate_logits=-s),
}
FORMS = {
    "Cauchy Gumbel Laplace LogNormal Logistic NanMaskedNormal Normal SoftLaplace VonMises": lambda f, a, s: f(a, s),
    "Beta FisherSnedecor Gamma GammaPoisson InverseGamma Kumaraswamy Weibull": lambda f, a, s: f(2 + a.exp(), 2 + s),
    "Chi2 Exponential HalfCauchy HalfNormal Poisson": lambda f, a, s: f(a.exp()),
    "Bernoulli ContinuousBernoulli Geometric": lambda f, a, s: f(logits=a),
    "OneHotCategorical OneHotCategoricalStraightThrough": lambda f, a, s: f(logits=vector(a)),
    "RelaxedBernoulli RelaxedBernoulliStraightThrough": lambda f, a, s: f(s, logits=a),
    "RelaxedOneHotCategorical RelaxedOneHotCategoricalStraightThrough": lambda f, a, s: f(s, logits=vector(a)),
}
for names, form in FORMS.items():
    for one in names.split():
        MAKERS[one] = lambda a, s, form=form, one=one: form(getattr(dist, one), a, s)
# Outputs for those that cannot draw any
OUTPUTS = {
    "CoalescentTimesWithRate": [-0.5, 0.5, 1.5],
    "GroupedNormalNormal": [0.3, -1.0, 0.5],
    "ImproperUniform": 1.0,
    "LogNormalNegativeBinomial": 2.0,
    "TruncatedPolyaGamma": 0.3,
    "VonMises3D": [0.6, 0.0, 0.8],
}


def drawn(fn):
    return fn.sample() if fn.batch_shape else fn.sample(torch.Size([ROWS]))


def classes(module):
    found = vars(module).items()
    return {
        name for name, kind in found if isinstance(kind, type) and issubclass(kind, torch.distributions.Distribution)
    }


def listed():
    """What the manual's table says becomes of each (name, role)."""
    page = (Path(__file__).parents[1] / "docs" / "programs.md").read_text()
    found = {}
    for names, *fates in re.findall(
        r"^\| (`.*?) \| (compiles|eager|refused) \| (compiles|eager|refused) \|", page, re.M
    ):
        for name in re.findall(r"`(\w+)`", names):
            found |= {(name, "prior"): fates[0], (name, "likelihood"): fates[1]}
    return found


def fate(name, role, device):
    """Whether the model is refused, runs eagerly or compiles. If it runs, it must give the eager model's numbers."""
    x = torch.linspace(-1, 1, ROWS, dtype=torch.float64, device=device)

    def model(data):
        w = pyro.sample("w", dist.Normal(0.3, 1.0))
        s = pyro.sample("s", dist.Gamma(2.0, 2.0))
        if role == "likelihood":
            ps.shuffled("y", MAKERS[name](w * data.x[:, 0], s), data)
        else:
            value = pyro.sample("value", MAKERS[name](w, s))
            ps.shuffled("y", dist.Normal(value.flatten()[-1] * data.x[:, 0], 1.0), data)

    rows = ps.Data(x, x, np.arange(ROWS) // 2).rows
    with isolated(rows, 0):
        try:
            if role == "likelihood":
                fn = MAKERS[name](x / 3, torch.ones(()))
                y = torch.tensor([OUTPUTS[name]] * ROWS) if name in OUTPUTS else drawn(fn)
                rows = ps.Data(x, y.double(), np.arange(ROWS) // 2).rows
            target = Target.unchecked(model, rows)
            points = torch.stack([target.first_point(0.2) for _ in range(2)])
            check_support(target.run(points[0]), "y")
            density = Density(target)
            matchings = torch.stack([torch.arange(ROWS), torch.arange(ROWS) ^ 1])
            with torch.enable_grad():
                (expected,) = density.joint(points[0].requires_grad_(), matchings[0])
        except (ValueError, NotImplementedError, AssertionError, RuntimeError) as error:
            return "refused", repr(error)
        points = points.detach()
        value = density.gradient(State(points, matchings))[0]  # this checks the other chain, and its gradient
    assert value.isfinite().all()
    torch.testing.assert_close(value[0], expected.detach())
    refusal = next((function.refusal for function in density.compiled if function.refusal), None)
    return "compiles" if refusal is None else "eager", refusal


def test_no_distribution_is_forgotten():
    assert (classes(dist) | classes(torch.distributions)) - ABSTRACT <= MAKERS.keys()
    assert {name for name, _ in listed()} <= MAKERS.keys()


@pytest.mark.parametrize("role", ["prior", "likelihood"])
@pytest.mark.parametrize("name", sorted(MAKERS))
def test_each_compiles_unless_the_manual_says_otherwise(name, role, device):
    if not hasattr(dist, name):
        pytest.skip(f"this release of Pyro has no {name}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found, why = fate(name, role, device)
    assert found == listed().get((name, role), "compiles"), why
