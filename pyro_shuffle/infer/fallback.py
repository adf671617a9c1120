"""The one policy for a fast path that fails its check: throw the work away, and do it again without that path.

It does not matter when the check fails, or under which method. The last check that passed does not vouch for the steps
after it, and a chain that has warmed up on a wrong density may have missed where the right one has its mass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import pyro

from pyro_shuffle.infer.engine import Job, Method
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.program.fast_paths import Attempt, Disqualified, Failures, attempting
from pyro_shuffle.runtime.checkpoint import Loop, random_streams

Outcome = TypeVar("Outcome")


def run_method(method: Method, job: Job) -> Estimate:
    """A fit in which no fast path failed. Its plan names those that had to be left out.

    Every try starts from the same random state, so a fit that resumes from a checkpoint need repeat only the last.
    """
    streams = [job.generator, *random_streams(job.target.rows.x.device)]
    first_states = [stream.get_state() for stream in streams]
    store = pyro.get_param_store()
    first_parameters = set(store.keys())

    def from_the_start() -> Estimate:
        for stream, state in zip(streams, first_states, strict=True):
            stream.set_state(state)
        for name in set(store.keys()) - first_parameters:  # those of an earlier try's guide
            del store[name]
        return job.engine.fit(method, job)

    checkpoint = job.loop.checkpoint
    estimate, avoided = with_fallback(from_the_start, job.loop, {} if checkpoint is None else checkpoint.avoided)
    for path, reason in avoided.items():
        estimate.plan.notes.append(f"the fit was begun again without {path}, since {reason}")
    return estimate


def with_fallback(
    work: Callable[[], Outcome], loop: Loop | None = None, avoided: Failures | None = None
) -> tuple[Outcome, Failures]:
    """What `work` gives in its first try with no failed check on any rank, and the fast paths that it did without."""
    loop = loop or Loop()
    avoided = avoided or {}
    while True:
        attempt = Attempt(avoided, stops_at_once=loop.ranks.size == 1)
        try:
            with attempting(attempt):
                outcome = work()
        except Disqualified as error:
            attempt.failed |= error.failures
        failed = {path: reason for found in loop.ranks.gather(attempt.failed) for path, reason in found.items()}
        if not failed:
            return outcome, avoided
        if failed.keys() <= avoided.keys():  # the work has no other path
            raise Disqualified(failed)
        avoided = avoided | failed
        if loop.checkpoint is not None:
            loop.checkpoint.start_again(avoided)
