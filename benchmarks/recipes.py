"""The methods of the paper's Table 6, and this package's default."""

import numpy as np
import torch
from uci import Split

import pyro_shuffle as ps


def least_squares(split: Split) -> float:
    """LR: least squares on the true pairs."""
    x, y = split.train.paired()
    weights = np.linalg.lstsq(np.c_[np.ones(len(x)), x], y, rcond=None)[0]
    return split.error(weights[0] + split.test_x @ weights[1:])


def paired_networks(splits: list[Split], epochs: int, seed: int = 0) -> list[float]:
    """DR: the paper's network on the true pairs, in plain torch, for splits of one shape in one batch."""
    torch.manual_seed(seed)

    def stacked(pairs: list) -> list[torch.Tensor]:
        return [torch.tensor(np.array(part), dtype=torch.float32) for part in zip(*pairs, strict=True)]

    x, y = stacked([split.train.paired() for split in splits])
    held = stacked([split.validation.paired() for split in splits])
    test = stacked([(split.test_x, split.test_y) for split in splits])
    count, width = len(splits), x.shape[-1]
    shapes = [((width, 20), width), ((1, 20), width), ((20, 1), 20), ((1, 1), 20)]
    weights = [((2 * torch.rand(count, *shape) - 1) / fan_in**0.5).requires_grad_() for shape, fan_in in shapes]
    adam = torch.optim.Adam(weights, lr=0.001, fused=True)

    def errors(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        hidden = torch.baddbmm(weights[1], x, weights[0]).relu()
        return (torch.baddbmm(weights[3], hidden, weights[2])[..., 0] - y).square().mean(1)

    best, kept = torch.full((count,), torch.inf), torch.zeros(count)
    for _ in range(epochs):
        order = torch.randperm(x.shape[1])
        for batch in zip(x[:, order].split(32, 1), y[:, order].split(32, 1), strict=True):
            adam.zero_grad()
            errors(*batch).sum().backward()
            adam.step()
        with torch.no_grad():
            score = errors(*held)
            best, kept = best.minimum(score), torch.where(score < best, errors(*test), kept)
    return kept.tolist()


def slr(split: Split, seed: int, device: str) -> ps.Result:
    """SLR: sparse EM for the linear model with unit noise, which is IRLS."""
    model, data = ps.ShuffledRegression(priors={"sigma": 1.0}), ps.Data.from_sets(*split.train[:2])
    return ps.fit(model, data, ps.EM("sparse", use_priors=False, starts=1), seed, device, progress=False)


def sdr(split: Split, seed: int, device: str, units: int = 20, **changes: object) -> ps.Result:
    """SDR: the paper's network on raw outputs with unit noise, by the published recipe."""
    network = ps.MLP((units,), activation="relu", skip=False, standardize=False)
    model, data = ps.ShuffledRegression(network, priors={"sigma": 1.0}), ps.Data.from_sets(*split.train[:2])
    method = ps.SSEM.paper(validation=ps.Data.from_sets(*split.validation[:2]), **changes)
    return ps.fit(model, data, method, seed, device, progress=False)


def default(split: Split, seed: int, device: str, with_validation: bool = True) -> ps.Result:
    """The default SSEM. It needs no early stopping, so it can fit the validation groups too."""
    sets = split.train.join(split.validation) if with_validation else split.train
    data = ps.Data.from_sets(sets.x, sets.y)
    return ps.fit(ps.ShuffledRegression("mlp"), data, ps.SSEM(), seed, device, progress=False)
