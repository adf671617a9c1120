"""How the density of an output with no partner changes if it comes from its own group's kind of people.

Sites, postcodes and batches differ. A stranger who resembles the group looks like a true pair beside the outputs at
large, so with that background alone the rate of false pairs comes out too low and the noise too high.
"""

import numpy as np
import pandas as pd

_EVIDENT = 3.0  # standard errors by which the groups must differ
_WIDEST = 100  # outputs


def local_log_ratio(x: np.ndarray, y: np.ndarray, of_input: np.ndarray, of_output: np.ndarray) -> np.ndarray | None:
    """Each output's log density given its group's inputs, less that at large. None if the groups are all alike.

    The outputs' normal scores are regressed on the inputs through the groups' means. A group's prediction is then
    shrunk as a random effect is, so that what a few inputs share by chance is not expected of a stranger. Saved fits
    work this out again, and have a site only if it is not None.
    """
    from scipy.special import ndtr, ndtri

    x = x.reshape(len(x), -1)
    frame = pd.DataFrame(y.reshape(len(y), -1))
    count = of_output.max() + 1
    sizes = np.bincount(of_input, minlength=of_output.max() + 1)
    used = np.count_nonzero(sizes)
    if used < 2 or len(x) - used < 10 or frame.shape[1] > _WIDEST:
        return None
    below = (frame.rank(method="min") - 1) / frame.count()
    upto = frame.rank(method="max") / frame.count()
    scores = pd.DataFrame(ndtri((below + upto).to_numpy() / 2))
    x = (x - x.mean(0)) / x.std(0).clip(min=1e-300)
    inputs, outputs = (
        part.groupby(codes).mean().reindex(range(count)).fillna(0).to_numpy()
        for part, codes in ((pd.DataFrame(x), of_input), (scores - scores.mean(), of_output))
    )
    weights = np.sqrt(np.minimum(sizes, np.bincount(of_output, frame.notna().any(axis=1), count)))[:, None]
    slopes = np.linalg.lstsq(inputs * weights, outputs * weights, rcond=1e-8)[0]
    means = inputs @ slopes
    within = np.square(x @ slopes - means[of_input]).sum(0) / (len(x) - used)
    between = sizes @ np.square(means) / (used - 1)
    # The regression picks the direction in which the groups differ most, even if that is by chance.
    chance = (1 + np.sqrt(min(x.shape[1] - 1, used) / used)) ** 2 + _EVIDENT * np.sqrt(2 / used + 2 / (len(x) - used))
    differ = between > chance * within + 1e-12
    if not differ.any():
        return None
    effects = differ * (between - within) * (used - 1) / (len(x) - np.square(sizes).sum() / len(x))
    centres = (means * effects * sizes[:, None] / (effects * sizes[:, None] + within).clip(min=1e-300))[of_output]
    if frame.shape[1] == 1:  # by the probability of each value's cell, which suits counts too
        spread = np.sqrt(max(1 - np.square(centres[frame.notna()]).mean(), 0.01))
        low, high = ((ndtri(edge.to_numpy()) - centres) / spread for edge in (below, upto))
        mass = np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))
        return np.nan_to_num(np.log(mass.clip(min=1e-300) / (upto - below).to_numpy()))[:, 0]
    whole = frame.notna().all(axis=1).to_numpy()
    ratio = np.zeros(len(frame))
    for sign, values in ((1, scores.to_numpy()[whole] - centres[whole]), (-1, scores.to_numpy()[whole])):
        covariance = (values.T @ values + np.eye(values.shape[1])) / (len(values) + 1)
        squares = (values * np.linalg.solve(covariance, values.T).T).sum(1)
        ratio[whole] -= sign * (squares + np.linalg.slogdet(covariance)[1]) / 2
    return ratio
