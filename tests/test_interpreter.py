"""Each operation of the interpreter must give what torch gives, whatever the strides, dtypes and values."""

import itertools
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from pyro_shuffle.compat import DispatchMode
from pyro_shuffle.ops.interpreter import rules
from pyro_shuffle.program.replay import replayable

aten = torch.ops.aten
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 0.1, 30.0, -800.0, 800.0, math.inf, -math.inf, math.nan]
CROSSINGS = {aten.copy_, aten.clone, aten.to}  # into the arena and out of it

UNARY = "neg abs sign sgn reciprocal sqrt rsqrt floor ceil trunc round exp expm1 log log1p tanh sigmoid relu sin cos"
UNARY += " atan erf erfc lgamma digamma logit isnan isinf logical_not nan_to_num"
BINARY = "add sub rsub mul div pow remainder maximum minimum clamp_min clamp_max logaddexp xlogy"
BINARY += " eq ne lt le gt ge logical_and logical_or logical_xor"


def with_gradient(function):
    def both(a, b, i):
        with torch.enable_grad():
            a = a.detach().requires_grad_()
            result = function(a)
            return result.detach(), *torch.autograd.grad(result, a, result.detach() * 0 + b[0])

    return both


def in_place(a, b, i):
    out = a * b
    kept = out + 1
    out.add_(b, alpha=2).masked_fill_(a > 0, -math.inf).exp_()
    return out, kept, (a + 1).copy_(b), (a + 2).zero_(), torch.empty_like(a).fill_(3), (a[:1] + 3).squeeze_(0)


# a is (3, 4, 11) and b is (11,), and i is (4, 11) with integers in [0, 3).
CASES = {
    **{name: lambda a, b, i, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: lambda a, b, i, name=name: getattr(torch, name)(a, b) for name in BINARY.split()},
    "numbers": lambda a, b, i: (a + 2, 2 - a, 2 / a, 2**a, a.clamp(-1, 0.5), a.clamp(max=b), a >= 0.1, a == 0.1),
    "powers": lambda a, b, i: tuple(a**power for power in (0, 2, 3, 0.5, -0.5, -1, -2, 1.7)),
    "options": lambda a, b, i: (a.sub(b, alpha=3), (i - 3).div(2, rounding_mode="trunc"), a.nan_to_num(1, 2, 3)),
    "three": lambda a, b, i: (a.addcmul(b, a, value=2), a.addcdiv(a, b, value=3), torch.where(i > 0, a, b)),
    "xlog1py": lambda a, b, i: torch.special.xlog1py(a, b),
    "masks": lambda a, b, i: (~(a > 0), (a > 0) & (b > 0), (a > 0) | (b > 0), (a > 0) ^ (b > 0), (a > 0) + (b > 0)),
    "integers": lambda a, b, i: (i * 7 - 5, (i - 2) // 2, (i - 5) % 3, i / 2, 1 / (i * -1), i.sum(0), (i > 0).sum()),
    "remainders": lambda a, b, i: (i % -2, (i + 2**51) % 1000, (i - 2**51) // 7, 7 % (i + 1)),
    "casts": lambda a, b, i: (a.float(), a.double(), a.bool(), a.nan_to_num(0, 9, -9).long(), i.to(a.dtype)),
    "in place": in_place,
    "broadcast": lambda a, b, i: (b.expand(3, 4, 11).exp(), a[:, :1] * a[:1, :, :1], a[0, 0, 0] + a[1, 1, 1]),
    "views": lambda a, b, i: (a.mT + 1, a[1:, ::2, 3], *a.unbind(1), *a.split(3, 2), a.diagonal(1), b.unfold(0, 3, 2)),
    "reshapes": lambda a, b, i: (a.reshape(12, 11).exp().view(6, 22), a.permute(2, 0, 1).flatten(), a.clone()),
    "many dimensions": lambda a, b, i: a.reshape(3, 1, 2, 1, 2, 1, 11) * a[:2, :3, :2].reshape(2, 1, 3, 1, 2, 1),
    "sums": lambda a, b, i: (a.sum(), a.sum(0), a.sum((0, -1), True), a.mean(1), a.mean(), b.expand(5, 11).sum(0)),
    "extremes": lambda a, b, i: (a.amax(-1), a.amin((0, 1)), a.max(), a.min(), (a > 0).any(0), a.all(1), a.any()),
    "positions": lambda a, b, i: (*a.max(1), *a.min(-1, True), a.argmax(0), i.argmin(1, True), a.norm(dim=(0, 2))),
    "logsumexp": lambda a, b, i: (a.logsumexp(0), a.logsumexp(-1, True), a.softmax(0), a.log_softmax(1)),
    "scans": lambda a, b, i: (a.cumsum(0), a.cumsum(-1), a[..., :3].cumprod(1), (i > 0).cumsum(1), a[:1].cumsum(0)),
    "products": lambda a, b, i: (a[0] @ a[1].T, a @ a.mT, a.mT @ a, a[0] @ b, b @ b),
    "sums of products": lambda a, b, i: (b.addmm(a[0, :, :4], a[1]), b.baddbmm(a.mT, a), b[:4].addmv(a[0], b, alpha=2)),
    "joins": lambda a, b, i: (torch.cat([a, a[:, :2]], 1), torch.stack([a[0], a[1]], -1), torch.cat([b, i[0]])),
    "pads": lambda a, b, i: (functional.pad(a, (1, 0, 2, 3), value=7), functional.pad(a, (-1, 2, 0, -2))),
    "triangles": lambda a, b, i: (a.tril(), a.triu(1), a.diag_embed(), b.diag_embed(-1), a.flip(0, -1)),
    "into views": lambda a, b, i: (
        a.slice_scatter(a[:, :2], 1, 0, 4, 2),
        a.select_scatter(a[0], 0, 2),
        a.diagonal_scatter(a[0, :3].T),
    ),
    "index": lambda a, b, i: (b[i], a[:, i - 3], a[i, :, i], a[:, i[:, :1], i[0]], a[i[0], i[1]], b.expand(3, 11)[i]),
    "gather": lambda a, b, i: (a[0].gather(0, i), a[1].gather(-1, i[:2]), a.index_select(1, i[0])),
    "adding at indices": lambda a, b, i: (
        a.index_put((i[0],), a[0], accumulate=True),
        a.index_put((i, i - 2), b, accumulate=True),
        a.index_add(2, i[0], a, alpha=2),
        a[0].scatter_add(1, i[:3], a[1]),
    ),
    "writing at indices": lambda a, b, i: (
        a.index_put((i[0, :1], i[1, :1]), b),
        aten._index_put_impl_(a + 1, [None, i[0, :1]], b),
        a.index_copy(1, i[0, :1], a[:, 3:]),
        a[0].scatter(0, i[:1], a[1]),
        a[0].scatter(1, i, 5),
    ),
    "softplus": with_gradient(lambda a: functional.softplus(a, 2)),
    "logsigmoid": with_gradient(functional.logsigmoid),
    "gradient of activations": with_gradient(lambda a: a.tanh() + a.sigmoid() + a.relu()),
    "gradient of logit": with_gradient(torch.logit),
    "gradient of softmax": with_gradient(lambda a: a.softmax(0) + a.log_softmax(0)),
    "gradient of views": with_gradient(lambda a: a[1, 1:].diagonal()),
}


class Seen(DispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations.add(func.overloadpacket)
        return func(*args, **(kwargs or {}))


def arguments(seed, dtype=torch.float64, special=0.0):
    generator = torch.Generator().manual_seed(seed)

    def numbers(*shape):
        odd = torch.tensor(SPECIAL, dtype=dtype)[torch.randint(len(SPECIAL), shape, generator=generator)]
        plain = 2 * torch.randn(shape, dtype=dtype, generator=generator)
        return torch.where(torch.rand(shape, generator=generator) < special, odd, plain)

    return numbers(11, 4, 3).permute(2, 1, 0), numbers(11), torch.randint(3, (4, 11), generator=generator)


def as_tuple(function):
    return lambda *given: found if isinstance(found := function(*given), tuple) else (found,)


@pytest.mark.parametrize("name", CASES)
def test_an_operation_runs_in_the_interpreter_and_equals_torchs(name):
    function = as_tuple(CASES[name])
    for dtype, tolerance in (torch.float64, 1e-12), (torch.float32, 1e-4):
        quick = replayable(function, arguments(0, dtype))
        for seed, special in enumerate([0, 0.1, 1, 1], 1):
            given = arguments(seed, dtype, special)
            with Seen() as seen:
                found = quick(*given)
            assert seen.operations <= CROSSINGS
            torch.testing.assert_close(found, function(*given), rtol=tolerance, atol=tolerance, equal_nan=True)


def linear_algebra(a, b, i):
    root, failures = torch.linalg.cholesky_ex(a @ a.mT)
    full = root + root.mT / 3  # the other triangle must not be read
    return (
        root,
        failures,
        failures == 0,
        *(
            torch.linalg.solve_triangular(full, a[0] if left else a.mT, upper=upper, left=left, unitriangular=unit)
            for upper, left, unit in itertools.product([False, True], repeat=3)
        ),
    )


def test_small_matrices_run_in_the_interpreter_unless_they_have_no_root():
    quick = replayable(linear_algebra, arguments(0))
    a, b, i = arguments(1)
    with Seen() as seen:
        found = quick(a, b, i)
    assert seen.operations <= CROSSINGS
    torch.testing.assert_close(found, linear_algebra(a, b, i), rtol=1e-10, atol=1e-10)
    for bad in 0, math.nan:
        a[1, 2] = bad
        torch.testing.assert_close(quick(a, b, i), linear_algebra(a, b, i), equal_nan=True)


def test_every_rule_has_a_case():
    with Seen() as seen:
        for function in (*CASES.values(), linear_algebra):
            function(*arguments(0))
    tested = {operation.__name__.removesuffix("_") for operation in seen.operations}
    assert {name for name in rules.RULES if hasattr(aten, name)} - tested <= {"isinf"}  # torch spells that one out


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "lgamma", "digamma"])
def test_a_function_is_accurate_over_the_whole_range(name):
    wide = torch.logspace(-320, 308, 4001, dtype=torch.float64)
    x = torch.cat([wide, -wide, 1 + wide, *(torch.linspace(-k, k, 4002, dtype=torch.float64) for k in (3, 40, 750))])
    function = as_tuple(getattr(torch, name))
    tolerances = {"rtol": 1e-13, "atol": 1e-13} if "gamma" in name else {"rtol": 1e-15, "atol": 1e-322}
    if name == "digamma":  # torch's own loses digits between the poles
        tolerances = {"rtol": 1e-11, "atol": 1e-11}
    torch.testing.assert_close(replayable(function, [x])(x), function(x), equal_nan=True, **tolerances)


def test_torch_does_the_rest_between_stretches_of_the_interpreter():
    def function(a, b, i):
        values, order = (a * b).sort(1)
        root = torch.linalg.inv(a @ a.mT)
        empty = torch.cat([a[:, :0].exp(), a], 1) + a[:, :0].sum(1, keepdim=True)
        large = b.exp().expand(30_000, 11).mT @ b.expand(30_000, 11)
        odd = torch.fft.fft(a + 1).real + (i.int() * 2**30 * 2).bitwise_xor(1)
        return (values + 1).asinh_() * order, values, root.mT * 2, empty, large + 1, odd, a[:0], torch.ones(2), b

    quick = replayable(function, arguments(0))
    given = [arguments(seed) for seed in (1, 2)]
    found = [quick(*each) for each in given]  # the second call must leave the first one's results alone
    torch.testing.assert_close(found, [function(*each) for each in given])


def test_random_programs_never_overwrite_a_buffer_that_is_in_use():
    steps = [
        lambda x, y: x * y.tanh(),
        lambda x, y: x.T.reshape(x.shape) - y,
        lambda x, y: x.asinh() + y[:1],
        lambda x, y: x.sum(1, keepdim=True).sigmoid() + y.sort(0).values,
        lambda x, y: torch.cat([x[:, 2:], y[:, :2]], 1),
        lambda x, y: x.gather(1, y.argsort(1)),
    ]
    for seed in range(5):
        choices = torch.randint(1000, (40, 3), generator=torch.Generator().manual_seed(seed)).tolist()

        def function(a, b, i, choices=choices):
            values = list(a)
            for step, x, y in choices:
                values.append(steps[step % len(steps)](values[x % len(values)], values[y % len(values)]))
            return tuple(values[::3])

        torch.testing.assert_close(replayable(function, arguments(0))(*arguments(1)), function(*arguments(1)))


def test_integers_beyond_float64_stay_exact():
    def function(i):
        return i * i + 1, i + (2**60 + 1), i.clamp(max=torch.tensor(2**62))

    quick = replayable(function, [torch.arange(3)])
    for given in torch.tensor([1, 2, 3]), torch.tensor([1, 2, 2**31 + 1]), torch.tensor([1, 2, 2**55 + 1]):
        assert all(map(torch.equal, quick(given), function(given)))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: x[i], 3),
        (lambda x, i: x[:, i], -4),
        (lambda x, i: x[i - i, i], 3),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.index_add(0, i, x[:1]), 10**12),
    ],
)
def test_an_index_out_of_range_raises_torchs_error(function, bad):
    quick = replayable(as_tuple(function), [torch.eye(3), torch.tensor([0])])
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        quick(torch.eye(3), torch.tensor([bad]))


def test_other_shapes_and_dtypes_are_refused():
    quick = replayable(lambda x: (x + 1,), [torch.ones(2, 3)])
    for other in torch.ones(3), torch.ones(2, 3, dtype=torch.int64):
        with pytest.raises(ValueError, match="recorded for arguments like"):
            quick(other)


def test_threads_can_share_a_function():
    points = [torch.full((20_000,), float(k), dtype=torch.float64) for k in range(200)]
    quick = replayable(lambda x: ((x + 1).log().exp().mean(),), points[:1])
    with ThreadPoolExecutor(4) as pool:
        found = [float(mean) for (mean,) in pool.map(quick, points)]
    assert found == pytest.approx(list(range(1, 201)))


def test_large_temporaries_stay_with_torch_and_are_freed_at_once():
    alive, counts = weakref.WeakSet(), []

    class Count(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts.append(len(alive))
            alive.add(result := func(*args, **(kwargs or {})))
            return result

    x = torch.ones(300_000)
    quick = replayable(lambda x: (x.exp().log().neg().abs().sqrt().sum(),), [x])
    with Count():
        (total,) = quick(x)
    assert float(total) == pytest.approx(300_000) and len(counts) == 6 and max(counts) == 1
