"""Priors from text such as `coef[age]=Normal(0, 2)`. The text is only matched against a list, and never run."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import pyro.distributions as dist
import torch

_PARAMETERS = {
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Cauchy": ("loc", "scale"),
    "Laplace": ("loc", "scale"),
    "HalfNormal": ("scale",),
    "HalfCauchy": ("scale",),
    "Exponential": ("rate",),
    "LogNormal": ("loc", "scale"),
    "Gamma": ("concentration", "rate"),
    "Beta": ("concentration1", "concentration0"),
    "Uniform": ("low", "high"),
    "LKJCholesky": ("dim", "concentration"),
}
_FORMS = ", ".join(f"{name}({', '.join(parameters)})" for name, parameters in _PARAMETERS.items())


def parse(texts: Iterable[str]) -> dict[str, Any]:
    """Each site's distribution, or the number that fixes it."""
    found = {}
    for text in texts:
        name, _, prior = (part.strip() for part in text.rpartition("="))  # a name may hold one, as coef[sex=F] does
        if not name or name.count("(") != name.count(")"):
            raise ValueError(
                f"--prior is {text!r}. Give a site and its prior, with plain numbers: 'coef=Normal(0, 2)'."
            )
        if name in found:
            raise ValueError(f"--prior names {name!r} twice. Keep one.")
        found[name] = _prior(text, prior)
    return found


def _prior(text: str, prior: str) -> Any:
    call = re.fullmatch(r"(\w+)\s*\((.*)\)", prior)
    numbers = [_number(part) for part in (call[2].split(",") if call else [prior])]
    if not all(map(math.isfinite, numbers)) or (call and len(numbers) != len(_PARAMETERS.get(call[1], ()))):
        raise ValueError(f"--prior is {text!r}. After the '=', give a number, or one of {_FORMS}.")
    if call is None:
        return numbers[0]
    values: list[Any] = [torch.tensor(number, dtype=torch.float64) for number in numbers]
    if call[1] == "LKJCholesky":
        values[0] = int(numbers[0]) if numbers[0].is_integer() else 0
    try:
        return getattr(dist, call[1])(*values, validate_args=True)
    except ValueError:
        form = f"{call[1]}({', '.join(_PARAMETERS[call[1]])})"
        raise ValueError(f"--prior is {text!r}, whose numbers are not possible for {form}. Correct them.") from None


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
