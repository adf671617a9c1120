"""A convolutional network, for images whose class labels are shuffled within groups.

Copy this to use your own `torch.nn.Module`, or to classify. The data are scikit-learn's 8 by 8 handwritten
digits. Each label is a one-hot row of y, so the mean that `predict` returns is the class probabilities.

    python models/digits_cnn.py [--device cuda]
"""

import argparse

import numpy as np
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits
from torch import nn

import pyro_shuffle as ps


def make_model():
    network = nn.Sequential(
        nn.Conv2d(1, 8, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 3 * 3, 10),
    )
    classes = ps.Likelihood(lambda eta: dist.OneHotCategorical(logits=eta), link="logit")
    return ps.ShuffledRegression(regressor=network, likelihood=classes)


def load(group_size=8, test_rows=397, seed=0):
    """Shuffled training data, then the test images and their digits."""
    rng = np.random.default_rng(seed)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)  # a tensor keeps its precision
    test, train = np.split(rng.permutation(len(images)), [test_rows])
    groups = np.arange(len(train)) // group_size
    shuffle = np.lexsort((rng.random(len(train)), groups))  # by group, and at random within each
    one_hot = np.eye(10)[digits.target[train[shuffle]]]
    return ps.Data(images[train], one_hot, groups=groups), images[test], digits.target[test]


def fit(data, device="cpu", seed=0):
    torch.manual_seed(seed)  # the fit starts from the network's own first weights
    method = ps.SSEM(epochs=60, starts=1)
    return ps.fit(make_model(), data, method=method, seed=seed, device=device, progress=False)


def main(device="cpu"):
    data, images, digits = load()
    probabilities = fit(data, device).predict(images)
    print(data)
    print(f"Test accuracy: {np.mean(probabilities.argmax(1) == digits):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
