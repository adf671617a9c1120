"""Programs as people write them: ready-made constants, writes in place, errors at wild points and fall-backs."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from reference import fit, on_device, simulate
from scipy import stats
from torch.distributions import AffineTransform
from torch.nn.functional import linear

import pyro_shuffle as ps
from pyro_shuffle.distributions.bounds import bounded_log_prob
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.plan import back_end
from pyro_shuffle.program.batching import batched
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.supports import transform_onto
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
X, Y, GROUPS = simulate([4, 1, 3, 2])
MASK = torch.tensor([True, False, True])


def filled(w):
    out = torch.zeros(3, 2)
    column = out[:, 1]  # a view from before the writes
    out[:, 0] = w
    out[1] += w[:2]
    out[MASK, 1] = w[MASK].exp()
    return out * column[:, None] + out.T.sum(0)[:, None]


def recursion(w):
    level = torch.empty_like(w)
    level[0] = w[0]
    for step in (1, 2):
        level[step] = 0.5 * level[step - 1].clone() + w[step]
    return level


def accumulated(w):
    total = torch.ones(3)
    same = total
    total += w
    total.index_add_(0, torch.tensor([0, 0]), w[1:])
    return same


def through_a_view(w):
    square = w[:, None] * w
    square.view(-1)[::4] += 1
    square[0].copy_(w)
    return square


def through_rarer_views(w):
    square = w[:, None] * w
    square.movedim(0, 1)[0] = 2 * w
    flat = square.ravel()
    square[2, 2] = w[0]
    return square + flat[-3:]


def multiplied(w):
    return torch.cat([w, w[:2]]).cumprod(0)


def nested(w):
    return batched(through_a_view)(torch.stack([w, 2 * w]))


def by_a_moving_mask(w):
    out = w * 2
    out[w < 0] = 0.5
    return out


@pytest.mark.usefixtures("defaults")
@pytest.mark.parametrize(
    "function",
    [filled, recursion, accumulated, through_a_view, through_rarer_views, multiplied, nested, by_a_moving_mask],
)
def test_writes_and_masks_are_batched_and_compiled(function):
    compiled = Compiled(lambda w: (function(w).sin().sum(),), (0,), gradient=True)
    for points in torch.randn(3, 4, 3):
        torch.testing.assert_close(batched(function)(points), torch.stack([function(point) for point in points]))
        gradients = compiled(points)[1]
    point = points[0].clone().requires_grad_()
    torch.testing.assert_close(gradients[0], torch.autograd.grad(function(point).sin().sum(), point)[0])
    assert compiled.refusal is None


def density_of(model, device):
    """The compiled log joint at two points, which must agree with the eager model's; the points' values; the target."""
    data = on_device(device, X, Y, GROUPS)
    with isolated(data.rows, 0):
        density = Density(target := checked_target(model, data.rows))
        points = torch.stack([target.first_point(0.3) for _ in range(2)])
        matchings = data.rows.groups.any_matching.expand(2, -1)
        found = density.gradient(State(points, matchings))[0]
        run = target.run(points[0])
        values = {name: value.cpu().numpy() for name, value in run.values.items()}
    assert "compiled graph" in back_end(*density.compiled)
    return float(found[0] - run.log_jacobian), values, Y[matchings[0].cpu()]


def test_float32_modules_priors_and_constants_are_fitted_in_float64(device):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.linear = PyroModule[torch.nn.Linear](2, 1)  # its bias stays a parameter
            self.linear.weight = PyroSample(dist.Gumbel(0.0, 2.0).expand([1, 2]).to_event(2))
            self.mixing = torch.tensor([[1.0, 0.5], [0.0, 2.0]], device=device)

        def forward(self, data):
            ps.shuffled("y", dist.Normal(self.linear(data.x @ self.mixing)[:, 0], 1.0, validate_args=True), data)

    model = Model()
    found, values, y = density_of(model, device)
    weight, bias = values["linear.weight"][0], values["linear.bias"]
    mean = X @ [[1, 0.5], [0, 2]] @ weight + bias
    expected = stats.norm.logpdf(y, mean).sum() + stats.gumbel_r.logpdf(weight, 0, 2).sum() - bias[0] ** 2 / 2
    assert found == pytest.approx(expected, abs=1e-10)
    assert model.mixing.dtype == model.linear.bias.dtype == torch.float32


def site(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event())


@pytest.mark.parametrize(
    ("mean", "weights"),
    [
        (lambda x: (x @ site("a", 2, 3) + site("b", 3)).tanh() @ site("c", 3) + site("d"), "abc"),
        (lambda x: linear(linear(x, site("a", 3, 2), site("b", 3)).relu_(), site("c", 1, 3))[:, 0], "abc"),
        (lambda x: x @ site("a", 2, 3) @ site("c", 3), ""),
        (lambda x: (x @ site("a", 2, 3)).sigmoid().sum(1) * site("c"), ""),
        (lambda x: (x @ site("a", 2, 1)).tanh() @ site("c", 1), ""),
        (lambda x: torch.cat([(x @ site("a", 2, 3)).tanh(), x], 1) @ site("c", 5), "ac"),
        (lambda x: ((x @ site("a", 2, 2)).sigmoid() * x) @ site("c", 2), ""),  # a gate for each feature
        (lambda x: (site("a", 3, 2) @ torch.eye(2)).sigmoid()[(x[:, 0] > 0).long()] @ site("c", 2), ""),  # by group
    ],
)
def test_only_a_hidden_layer_makes_sites_a_network(mean, weights, device):
    rows = on_device(device, X, Y, GROUPS).rows
    with isolated(rows, 0):
        target = checked_target(lambda data: ps.shuffled("y", dist.Normal(mean(data.x), 1.0), data), rows)
    assert {name for name, one in target.sites.items() if one.network} == set(weights)


def test_a_users_other_sites_are_watched_beside_a_network(device):
    def model(data):
        bias = pyro.sample("bias", dist.Normal(0.0, site("log_scales", 2).exp()).to_event(1))
        network = (data.x @ site("first", 2, 2) + bias).tanh() @ site("second", 2)
        mean = site("gain") * network + data.x @ site("slopes", 2) + site("coef") * data.x[:, 0].square()
        ps.shuffled("y", dist.Normal(mean, 1.0), data)

    rows = on_device(device, X, Y, GROUPS).rows
    with isolated(rows, 0):
        target = checked_target(model, rows)
        values = target.run(target.first_point(0.1)).values
        assert set(choose_engine(target).watched(target, values, None)) == {"gain", "slopes", "coef"}


def test_a_site_of_the_rows_can_be_reparameterised(device):
    @poutine.reparam(config={"shift": LocScaleReparam(0.0)})
    def model(data):
        with pyro.plate("rows", len(data)):
            shift = pyro.sample("shift", dist.Normal(1.0, 2.0))
        ps.shuffled("y", dist.Normal(shift, 1.0), data)

    found, values, y = density_of(model, device)
    unit = values["shift_decentered"]
    assert found == pytest.approx(stats.norm.logpdf([unit, y - 1 - 2 * unit]).sum())


def shifted(start):
    return dist.TransformedDistribution(dist.Exponential(torch.ones_like(start)), AffineTransform(start, 1.0))


def bounded_by_the_outputs(data, w):
    return shifted((w - 2 + Y.min()).expand(len(data)))


def bounded_by_other_data(data, w):
    pyro.sample("audit", dist.Pareto(w.exp(), 2.0), obs=torch.tensor([2.0, 3.0]).exp())
    return dist.Normal(0.0, 1.0)


@pytest.mark.parametrize("likelihood", [bounded_by_the_outputs, bounded_by_other_data])
def test_there_is_no_density_beyond_a_bound(likelihood, device):
    rows = on_device(device, X, Y, GROUPS).rows
    with isolated(rows, 0):
        density = Density(checked_target(lambda data: ps.shuffled("y", likelihood(data, site("w")), data), rows))
        points = torch.tensor([[1.9], [2.1]])  # the bound on w is 2
        inside, outside = density.gradient(State(points, rows.groups.any_matching.expand(2, -1)))[0]
    assert inside.isfinite() and outside == -torch.inf and density.compiled[1].refusal is None


def test_a_transformed_prior_keeps_the_bounds_of_its_base(device):
    def model(data):
        pyro.sample("above", shifted(torch.tensor([2.0, 2.0])).to_event(1))
        pyro.sample("within", dist.TransformedDistribution(dist.Beta(1.0, 3.0), AffineTransform(1.0, -2.0)))
        ps.shuffled("y", dist.Laplace(data.x[:, 0], 1.0), data)

    draws = fit(model, ps.Data.paired(X, Y), ps.MCMC(300, 100, thin=1), device).posterior
    assert draws["above"].min() > 2
    assert_mean(draws["above"][..., 0], 3.0)
    assert_mean(draws["within"], 0.5)


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_the_entries_that_obs_mask_discards_have_a_proper_density(scale, device):
    def model(data):
        with pyro.plate("labs", 3), poutine.scale(scale=scale):
            pyro.sample("z", dist.Normal(0.0, 2.0), obs=torch.tensor([1.0, 0.0, 3.0]), obs_mask=MASK.to(device))
        ps.shuffled("y", dist.Normal(0.0, 1.0), data)

    rows = on_device(device, X, Y, GROUPS).rows
    with isolated(rows, 0):
        points = torch.tensor([[0.0, 0.0, 0.0], [2.0, 4.0, 6.0]])
        found = Density(checked_target(model, rows)).log_prob(State(points, rows.groups.any_matching.expand(2, -1)))
    assert float(found[0] - found[1]) == pytest.approx((1 + scale * 4 + 9) / 2)


def test_a_masked_value_that_would_spoil_the_gradient_is_refused(device):
    def model(data):
        with poutine.mask(mask=MASK.to(device)):
            pyro.sample("audit", dist.Normal(site("w"), 1.0), obs=torch.tensor([1.0, torch.nan, 3.0]))
        ps.shuffled("y", dist.Normal(0.0, 1.0), data)

    with pytest.raises(ps.DataError, match=r"'audit' has NaN.*masked out"):
        density_of(model, device)


def test_a_table_that_is_too_short_for_a_discrete_site_is_refused(device):
    def model(data):
        choice = pyro.sample("choice", dist.Categorical(torch.tensor([0.5, 0.5, 1e-6])))
        ps.shuffled("y", dist.Laplace(site("levels", 2).gather(0, choice[None]), 1.0), data)

    with pytest.raises(ValueError, match="out of range where the site 'choice' is 2"):
        fit(model, ps.Data.paired(X, Y), ps.MCMC(5, 5, 2), device)


def test_a_built_in_model_compiles_with_a_prior_that_was_expanded_outside(device):
    priors = {"coef": dist.Gumbel(0.0, 1.0).expand([2]), "intercept": 0.0, "sigma": 1.0}
    found, values, y = density_of(ps.ShuffledRegression(priors=priors), device)
    coef = values["coef"]
    assert found == pytest.approx(stats.norm.logpdf(y, X @ coef).sum() + stats.gumbel_r.logpdf(coef).sum())


def test_derived_sites_stay_in_the_posterior_and_data_do_not(device):
    @poutine.reparam(config={"w": LocScaleReparam(0.0)})
    def model(data):
        w = pyro.sample("w", dist.Normal(1.0, 2.0))
        twice = pyro.sample("twice", dist.Delta(2 * w))
        pyro.sample("audit", dist.Normal(w, 1.0), obs=torch.tensor(3.0))
        ps.shuffled("y", dist.Normal(twice * data.x[:, 0], 1.0), data)

    found, values, y = density_of(model, device)
    assert set(values) == {"w_decentered", "w", "twice"}
    unit, w = values["w_decentered"], values["w"]
    expected = stats.norm.logpdf(y, 2 * w * X[:, 0]).sum() + stats.norm.logpdf([unit, 3 - w]).sum()
    assert found == pytest.approx(expected) and w == pytest.approx(1 + 2 * unit)


def test_an_impossible_value_at_a_second_site_is_refused(device):
    def model(data):
        rate = pyro.sample("rate", dist.Exponential(1.0))
        pyro.sample("audit", dist.Poisson(rate), obs=torch.tensor([1.0, 2.5]))
        ps.shuffled("y", dist.Normal(rate * data.x[:, 0], 1.0), data)

    with pytest.raises(ps.DataError, match=r"'audit' has values that Poisson cannot give.*whole numbers"):
        density_of(model, device)


@pytest.mark.usefixtures("defaults")
def test_the_jacobian_onto_positive_definite_matrices():
    transform = transform_onto(dist.constraints.positive_definite)
    raw = torch.randn(6)
    rows, columns = torch.tril_indices(3, 3)
    jacobian = torch.autograd.functional.jacobian(lambda vector: transform(vector)[rows, columns], raw)
    torch.testing.assert_close(transform.log_abs_det_jacobian(raw, transform(raw)), jacobian.slogdet()[1])
    torch.testing.assert_close(transform.inv(transform(raw)), raw)


def assert_mean(draws, expected):
    error = draws.std() / rhat_and_ess(draws[..., None])[1][0] ** 0.5
    assert abs(draws.mean() - expected) < 4.5 * error < draws.std() / 2


def test_a_direction_is_sampled_on_its_sphere(device):
    def model(data):
        pyro.sample("direction", dist.VonMises3D(torch.tensor([0.0, 0.0, 2.0])))
        ps.shuffled("y", dist.Laplace(data.x[:, 0], 1.0), data)

    draws = fit(model, ps.Data.paired(X, Y), ps.MCMC(300, 100, thin=1), device).posterior["direction"]
    assert_mean(draws[..., 2], 1 / np.tanh(2) - 1 / 2)


def no_root(w):
    return torch.linalg.cholesky((1 - w).reshape(1, 1)).sum()


def invalid(w):
    return dist.Bernoulli(w.sum().clamp(min=0), validate_args=True).mean


def out_of_range(w):
    return torch.zeros(2)[w.abs().long().reshape(1) * 2].sum() + w.sum()


def eagerly(w):
    return no_root(w) if w > 0 else w.sum()


@pytest.mark.usefixtures("defaults")
@pytest.mark.filterwarnings("ignore:The model cannot be compiled")
@pytest.mark.parametrize("function", [no_root, invalid, out_of_range, eagerly])
@pytest.mark.parametrize("first", [[0.2, 0.4], [0.2, 5.0], [5.0, 5.0], [torch.nan, torch.nan]])
def test_an_error_at_a_wild_point_is_nan_for_that_chain_alone(function, first):
    compiled = Compiled(lambda w: (function(w),), (0,), gradient=True)
    for values in (first, [0.3, 0.5], [0.5, 7.0], [7.0, 0.5], [0.1, 0.6]):
        points = torch.tensor(values)[:, None]
        for found, point in zip(compiled(points)[0], points, strict=True):
            assert found.isnan() if not point < 1 else torch.isclose(found, function(point))
    assert (compiled.refusal is None) == (function is not eagerly)


@pytest.mark.parametrize("family", [dist.Laplace, dist.Normal])
def test_the_posterior_ends_where_the_model_has_no_density(family, device):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        ps.shuffled("y", family(data.x[:, 0] + no_root(w).gt(1e9), 1.0), data)

    draws = fit(model, ps.Data.paired(X, Y), ps.MCMC(400, 100, thin=1), device).posterior["w"]
    assert draws.max() < 1
    assert_mean(draws, stats.truncnorm(-np.inf, 1).mean())


@pytest.mark.filterwarnings("ignore:The model cannot be compiled")
def test_a_bug_in_a_rare_branch_still_surfaces(device):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        ps.shuffled("y", dist.Laplace(data.x @ torch.ones(3 if w > 1.3 else 2), 1.0), data)

    with pytest.raises(RuntimeError, match="size mismatch"):
        fit(model, ps.Data.paired(X, Y), ps.MCMC(300, 100, thin=1), device)


@pytest.mark.parametrize(
    ("prior", "likelihood", "place"),
    [
        (dist.NanMaskedNormal, dist.Normal, r"at the site 'w' \(NanMaskedNormal\), in line \d+ of test_programs.py"),
        (dist.Normal, dist.NanMaskedNormal, r"at the site 'response' \(NanMaskedNormal\)"),
        (dist.Normal, lambda eta, s: dist.Normal(eta if eta[0] > 0 else -eta, s), r"after the site 'w', in line \d+"),
    ],
)
def test_a_fall_back_is_announced_before_sampling_with_its_site(prior, likelihood, place, device, monkeypatch):
    def model(data):
        w = pyro.sample("w", prior(0.5, 1.0))
        ps.shuffled("response", likelihood(w * data.x[:, 0].abs(), 1.0), data)

    monkeypatch.setattr("pyro_shuffle.infer.mcmc.sampler.Sampler.advance", lambda *_: pytest.fail("it sampled"))
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match=f"cannot be compiled.*{place}"):
        warnings.filterwarnings("error", "The model cannot", RuntimeWarning)
        fit(model, ps.Data(X, Y, GROUPS), ps.MCMC(5, 5), device)


@pytest.mark.usefixtures("defaults")
def test_what_cannot_be_recorded_still_runs_as_one_batch():
    calls = []

    def function(point, limits):
        calls.append(1)
        return ((point[limits > 0] ** 2).sum(),)

    compiled = Compiled(function, (0, None), gradient=True)
    points, limits = torch.randn(8, 3), torch.tensor([1.0, -1.0, 1.0])
    with pytest.warns(RuntimeWarning, match="all the chains at once"):
        for _ in range(3):
            compiled(points, limits)
    calls.clear()
    torch.testing.assert_close(compiled(points, -limits)[1], 2 * points * (limits < 0))
    assert len(calls) == 1


@pytest.mark.parametrize("shifted", [False, True])
def test_each_component_of_a_mixture_keeps_its_own_bounds(shifted):
    starts = torch.tensor([1.0, 3.0], dtype=torch.float64)
    values = np.array([0.5, 2.0, 4.0])
    if shifted:
        unit = dist.Exponential(torch.ones_like(starts))
        components = dist.TransformedDistribution(unit, dist.transforms.AffineTransform(starts, 1.0))
        densities = stats.expon.pdf(values[:, None], starts.numpy())
    else:
        components = dist.Pareto(starts, 2.0)
        densities = stats.pareto.pdf(values[:, None], 2.0, scale=starts.numpy())
    with pyro.validation_enabled(False):
        components._validate_args = components.base_dist._validate_args = False
        mixture = dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.3, 0.7], dtype=torch.float64)), components)
        found = bounded_log_prob(mixture, torch.tensor(values)).exp()
        together = bounded_log_prob(mixture.expand([2]).to_event(1), torch.tensor(values[1:])).exp()
    np.testing.assert_allclose(found, densities @ [0.3, 0.7])
    np.testing.assert_allclose(together, found[1:].prod())
