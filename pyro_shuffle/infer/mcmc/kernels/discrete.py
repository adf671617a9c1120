"""Gibbs draws by enumeration, for a model's own discrete sites."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import Counter, checking
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import gumbel
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.failures import first_line, is_bad_index, is_bad_value
from pyro_shuffle.program.fast_paths import disqualify, is_allowed
from pyro_shuffle.program.isolation import side_stream
from pyro_shuffle.program.target import Target


def enumerable(target: Target) -> tuple[str, ...]:
    """The discrete sites, but for those of buffets and factor models, which have kernels of their own."""
    return tuple(name for name, site in target.sites.items() if site.discrete is not None and not site.unlabelled)


class DiscreteGibbs(Kernel):
    """Draws discrete sites from their exact conditionals, by trying each value.

    The elements of a site are drawn all at once where no term of the density depends on two of them, as with a
    mixture's assignments. Otherwise they are drawn one by one.

    Args:
        sites: by default, all the discrete ones. Each needs a distribution with an enumerable support.
    """

    kernel_state: Counter

    is_capturable = True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        density.indices(self.sites)
        self.sites = self.sites or enumerable(density.target)
        self._updates = [_Update(density, name, state) for name in self.sites]
        self.kernel_state = Counter()

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        is_checked = checking(self.kernel_state.calls, self.warmup)
        self.kernel_state.calls += 1
        return self._draw(state, generator, is_checked), Info()

    def next_choice(self) -> tuple[()] | None:
        if checking(self.kernel_state.calls, self.warmup):
            return None
        self.kernel_state.calls += 1
        return ()

    def repeatable_move(self, state: State, choice: tuple[()], generator: Generator) -> tuple[State, Info]:
        return self._draw(state, generator, is_checked=False), Info()

    def _draw(self, state: State, generator: Generator, is_checked: bool) -> State:
        for update in self._updates:
            if is_checked:
                update.require_same_values(state)
            if update.owners is None:
                state = update.in_turn(state, generator)
                continue
            state, expected = update.at_once(state, generator)
            if is_checked and not update.agrees(state, expected):
                disqualify(update.path, "its elements depend on each other in part of the posterior")
        return state

    def plan_steps(self) -> list[Step]:
        steps = []
        for update in self._updates:
            how = "one element at a time" if update.owners is None else "the whole plate at once"
            steps.append(Step((update.name,), f"Gibbs by enumeration, {how}", True))
        return steps


class _Update:
    """One discrete site, whose B elements each take one of V values."""

    def __init__(self, density: Density, name: str, state: State) -> None:
        self.name = name
        self.path = f"the joint draw of {name!r}"
        self._density = density
        target = density.target
        fn = cells(target.run(state.point[0]).fns[name]) if target.sites[name].discrete is not None else None
        if fn is None or not fn.has_enumerate_support:
            raise ValueError(
                f"The site {name!r} has no finite list of values, so no kernel can update it. Give it a bounded "
                "distribution, such as a Categorical, or pass a kernel of your own."
            )
        support = fn.enumerate_support(expand=False)
        self._counted = hasattr(fn, "total_count")  # its values, unlike a Categorical's, are set by a tensor's
        self._values = support.reshape(len(support), -1).to(state.point)  # (V, width)
        self._index = density.indices([name]).view(-1, self._values.shape[1])  # (B, width)
        self._require_valid_indices(state.point[0])
        self._terms = density.compile(self._all_terms, (0, 0))
        self.owners = self._find_owners(state) if is_allowed(self.path) else None

    def _require_valid_indices(self, point: Tensor) -> None:
        """An index out of range counts as a rejection, so a table that is too short would silently lose a value."""
        for value in self._values[[0, -1]]:
            try:
                self._density.target.run(point.index_copy(0, self._index.flatten(), value.repeat(len(self._index))))
            except Exception as error:
                if is_bad_index(error):
                    raise ValueError(
                        f"The model indexes out of range where the site {self.name!r} is {value.squeeze().tolist()} "
                        f"({first_line(error)}). Give what it indexes an entry for each of the site's values."
                    ) from error
                if not is_bad_value(error):
                    raise

    def require_same_values(self, state: State) -> None:
        """The values were listed once, so the list must not follow another site."""
        if not self._counted:
            return
        for point in state.point[:4]:
            if (cells(self._density.target.run(point).fns[self.name]).total_count != len(self._values) - 1).any():
                raise ValueError(
                    f"The possible values of the site {self.name!r} depend on another site. Give it a Categorical "
                    "over all the values that it can ever take, with probability 0 for those that it cannot."
                )

    def _all_terms(self, point: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
        """Each term of the log density, and numbers that depend on the same elements whatever the matching."""
        run = self._density.target.run(point)
        terms = []
        for name, term in run.terms.items():
            fn = run.fns[name]
            if cells(fn) is not fn and name in run.values:  # split an event into its cells
                parts = cells(fn).log_prob(run.values[name]).reshape(term.numel(), -1)
                total = parts.sum(1)
                terms.append(
                    torch.where(total[:, None] == term.reshape(-1, 1), parts, term.reshape(-1, 1) / parts.shape[1])
                )
            else:
                terms.append(term)
        shared = [*(term.reshape(-1) for term in terms), (run.log_jacobian + 0 * point[0]).reshape(1)]
        outputs = run.rows.outputs
        assert outputs is not None
        unmasked = of_true_pairs(run.fn).log_prob(outputs.values[matching])
        if isinstance(run.fn, Mismatched):
            unmasked = unmasked + run.fn.logits
        return torch.cat([run.pairs(matching), *shared]), torch.cat([unmasked, *shared])

    def _set(self, point: Tensor, choice: Tensor) -> Tensor:
        """The points with element b at value number `choice[:, b]`."""
        return point.index_copy(1, self._index.flatten(), self._values[choice].flatten(1))

    def _find_owners(self, state: State) -> Tensor | None:
        """For each term, the one element that it depends on, or B for none. None if some term has two.

        Changing the elements whose number has some bit set, and then the others, spells out each term's owner.
        """
        count = len(self._index)
        choices = len(self._values)
        others = max(choices - 1, 1)
        device = state.point.device
        elements = torch.arange(count, device=device)
        generator = side_stream(device)
        bits = max((count - 1).bit_length(), 1)
        seen: list[Tensor] = []
        for _ in range(min(4 * choices, 24)):
            # Two random settings, which differ in every element.
            shape = (2, len(state.point), count)
            base, step = torch.randint(choices * others, shape, generator=generator, device=device)
            other = (base + 1 + step % others) % choices
            base = base % choices
            reference = self._terms(self._set(state.point, base), state.matching)[1]
            for probe in range(2 * bits):
                bit, value = divmod(probe, 2)
                changed = ((elements >> bit) & 1) == value
                terms = self._terms(self._set(state.point, torch.where(changed, other, base)), state.matching)[1]
                differs = ((terms != reference) & ~(terms.isnan() & reference.isnan())).any(0)
                if probe == len(seen):
                    seen.append(differs)
                seen[probe] = seen[probe] | differs
        clear, marked = torch.stack(seen).view(bits, 2, -1).unbind(1)
        if (clear & marked).any():
            return None
        owners = (marked.long() << torch.arange(bits, device=device)[:, None]).sum(0)
        return torch.where((clear | marked).any(0), owners, count).clamp(max=count)

    def at_once(self, state: State, generator: Generator) -> tuple[State, Tensor]:
        """The new state, and the terms that it must have if the elements are independent."""
        assert self.owners is not None
        chains = len(state.point)
        count = len(self._index)
        every = state.matching.new_zeros(chains, count)
        terms = torch.stack(
            [
                self._terms(self._set(state.point, every + value), state.matching)[0]
                for value in range(len(self._values))
            ]
        )
        logits = index_add(terms.new_zeros(len(terms), chains, count + 1), 2, self.owners, terms)
        choice = _pick(logits, gumbel(logits, generator))
        expected = terms.gather(0, choice[None, :, self.owners])[0]
        return State(self._set(state.point, choice[:, :count]), state.matching), expected

    def agrees(self, state: State, expected: Tensor) -> bool:
        tolerance = torch.finfo(expected.dtype).eps ** 0.5
        return torch.allclose(self._terms(*state)[0], expected, tolerance, tolerance)

    def in_turn(self, state: State, generator: Generator) -> State:
        point = state.point
        chains = len(point)
        choices = len(self._values)
        matchings = state.matching.repeat(choices, 1)
        values = self._values.repeat_interleave(chains, 0)
        noise = gumbel(point, generator, len(self._index), choices, chains)
        for index, jitter in zip(self._index, noise, strict=True):
            trials = point.repeat(choices, 1).index_copy(1, index, values)
            logits = self._density.log_prob(State(trials, matchings)).view(choices, chains)
            point = point.index_copy(1, index, self._values[_pick(logits, jitter)])
        return State(point, state.matching)


def _pick(logits: Tensor, noise: Tensor) -> Tensor:
    """A draw along the first dimension, given Gumbel noise. A value whose density is undefined is never drawn."""
    return (logits.nan_to_num(-torch.inf, neginf=-torch.inf) + noise).argmax(0)
