"""CUDA graphs: on the GPU with `--device cuda`, and otherwise on the stand-in of `simulated_gpu.py`."""

import gc
import itertools
import random

import pytest
import torch
from reference import seeded
from simulated_gpu import real_or_simulated_gpu, simulated_gpu

from pyro_shuffle.infer.fallback import with_fallback
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.fast_paths import Attempt, Disqualified, attempting


@pytest.fixture
def gpu(device):
    with real_or_simulated_gpu(device) as found:
        yield found


def walk(function, device, calls=12):
    """The places of a walk that `function(place, steps, generator)` makes, and the next draw of its generator."""
    generator = torch.Generator(device).manual_seed(seeded(1))
    places = [torch.zeros(3, dtype=torch.float64, device=device)]
    for call in range(calls):
        places.append(function(places[-1], 1 + call % 2, generator)["place"])
    return torch.stack([*places, normal(places[0], generator)])


def wander(place, steps, generator):
    for _ in range(steps):
        place = (place / 2).add_(normal(place, generator))
    return {"place": place}


def test_replays_give_the_functions_draws(gpu, device):
    step = Captured(wander, "the walk")
    assert torch.equal(walk(step, device), walk(wander, device))
    assert step.note() == "the walk was replayed as a checked CUDA graph, in 10 of 12 calls"


def test_a_cpu_just_calls_the_function():
    step = Captured(wander, "the walk")
    assert torch.equal(walk(step, "cpu"), walk(wander, "cpu")) and step.note() is None


def test_a_replay_runs_no_python_and_never_waits():
    runs = []
    step = Captured(lambda value: runs.append(1) or value.exp().sum() + 1, "the sum")
    with simulated_gpu() as gpu:
        for _ in range(3):
            step(torch.zeros(2))
        runs.clear()
        ones = torch.ones(2)
        with gpu.counting() as counts:
            found = step(ones)
    assert found == ones.exp().sum() + 1 and not runs
    assert (counts.launches, counts.replays, counts.kernels, counts.waits) == (3, 1, 5, 0)


UNFIT = {
    "item": (lambda place, generator: place * (float(place[0]) > 0), "it waits for the host"),
    "mask": (lambda place, generator: place + place[place > 0].sum(), "it waits for the host"),
    "list": (lambda place, generator: place[[2, 0, 1]], "it waits for the host"),
    "tensor": (lambda place, generator: place * place.new_tensor(0.5), "it waits for the host"),
    "global draw": (lambda place, generator: place + 0 * torch.rand_like(place), "a generator that it was not given"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_what_cannot_be_captured_runs_eagerly_and_says_why(gpu, device, case):
    change, reason = UNFIT[case]

    def function(place, steps, generator):
        return wander(change(place, generator), steps, generator)

    step = Captured(function, "the walk")
    assert torch.equal(walk(step, device), walk(function, device))
    assert "was not captured" in step.note() and reason in step.note()


def test_a_capture_that_cuda_spoils_is_undone(gpu, device):
    def function(place, steps, generator):
        moved = wander(place, steps, generator)
        if torch.cuda.is_current_stream_capturing():  # so that no rehearsal shows it
            torch.cuda.synchronize()
        return moved

    step = Captured(function, "the walk")
    assert torch.equal(walk(step, device), walk(wander, device)) and "CUDA refused it" in step.note()
    assert gc.isenabled() and torch.rand(2, device=device).isfinite().all()
    later = Captured(wander, "the walk")
    assert torch.equal(walk(later, device), walk(wander, device)) and later.replays


class Faulty:
    """Steps with a value that a graph would freeze."""

    def __init__(self, device):
        self.calls = 0
        self.size = 1.0
        self.shift = torch.zeros((), device=device)
        self.choices = random.Random(0)

    def counts(self, place, steps, generator):
        self.calls += 1
        return wander(place / self.calls, steps, generator)

    def chooses(self, place, steps, generator):
        return wander(place * self.choices.random(), steps, generator)

    def rebinds(self, place, steps, generator):
        self.shift = self.shift + 1
        return wander(place + self.shift, steps, generator)

    def writes(self, place, steps, generator):
        return wander(place + self.shift.add_(1), steps, generator)

    def reads(self, place, steps, generator):
        return wander(place * self.size + self.shift, steps, generator)


@pytest.mark.parametrize("fault", ["counts", "chooses", "rebinds", "writes", "new size", "new shift"])
def test_a_frozen_value_never_reaches_the_result(gpu, device, fault):
    def work(wrap):
        faulty = Faulty(device)
        step = wrap(getattr(faulty, fault, faulty.reads))
        calls = itertools.count()

        def tuned(place, steps, generator):
            is_due = next(calls) == 8
            if is_due and fault == "new size":
                faulty.size = 0.5
            if is_due and fault == "new shift":
                faulty.shift = faulty.shift + 1
            return step(place, steps, generator)

        return walk(tuned, device, 70)

    found, avoided = with_fallback(lambda: work(lambda function: Captured(function, "the walk")))
    assert torch.equal(found, work(lambda function: function)) and list(avoided) == ["CUDA graphs"]


def test_a_compiled_function_joins_the_graph_and_is_still_checked(gpu, device):
    scale = [0.5]
    inner = Compiled(lambda point: (point * scale[0],), (0,))

    def function(place, steps, generator):
        return wander(inner(place[None])[0][0], steps, generator)

    step = Captured(function, "the walk")
    assert torch.equal(walk(step, device), walk(function, device)) and step.replays == 10
    scale[0] = 0.25
    with attempting(Attempt({})), pytest.raises(Disqualified, match="compiled graphs"):
        walk(step, device, 70)
