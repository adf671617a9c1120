"""What the moves need of a model, made once."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.factors.arrays import Priors


class Setting:
    """A model, with its constants on the device.

    Attributes:
        priors: each field is a tensor.
        x: (d + 1, N): the inputs, and last the constant 1.
        design, rounded: (N, r + 1): the inputs' basis and the constant 1, for the gates; and that in float32.
        first_users: (N,): the prior chance that a new factor's first user is row n or an earlier one.
    """

    def __init__(self, model: Reader, priors: Priors) -> None:
        self.model = model
        self.priors = Priors._make(model.x.new_tensor(value).contiguous() for value in priors)
        self.x = pad(model.x.T, (0, 0, 0, 1), value=1.0).contiguous()
        self.design = pad(model.basis.vectors[:, :-1], (0, 1), value=1.0)
        self.rounded = self.design.float()
        # Summed on the host, since a GPU's running sums may round differently from one run to the next.
        weights = 1 / (priors.concentration + torch.arange(model.num_rows, dtype=torch.float64, device="cpu"))
        totals = weights.cumsum(0)
        self.first_users = (totals / totals[-1]).to(model.x.device)
