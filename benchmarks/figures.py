"""Redraw Figures 3 and 4 of Shuffled Deep Regression."""

from functools import cache, partial

import matplotlib.pyplot as plt
import numpy as np
import recipes
import uci
from journal import Journal, options

BLUE, ORANGE, GREEN = "#0072B2", "#D55E00", "#009E73"
COLOURS = {"SLR": ORANGE, "SDR": BLUE, "default": GREEN}


class Experiments:
    def __init__(self) -> None:
        self.arguments = options(__doc__).parse_args()
        self.journal = Journal("figures", self.arguments)
        self.quick = self.arguments.quick
        self.seeds = range(1 if self.quick else 3)
        self.load = cache(partial(uci.load, self.arguments.data))

    def run(self, name: str, size: int, method: str, seed: int, groups: int | None = None, **changes: object) -> dict:
        def work() -> dict:
            split = uci.split(*self.load(name), size, seed)
            split = split._replace(train=split.train.first(groups or len(split.train.x)))
            fit = {
                "SLR": recipes.slr,
                "SDR": partial(recipes.sdr, **{"epochs": 20 if self.quick else 2000, "patience": 200, **changes}),
                "default": partial(recipes.default, with_validation=False),
            }[method]
            result = fit(split, seed, self.arguments.device)
            record: dict = {"error": split.error(result.predict(split.test_x))}
            if name == "mpg_1d":
                record["curve"] = result.predict(self.grid()).tolist()
            if "start" in changes:
                record["loss"] = (-result.history["objective"] / split.train.y.size).tolist()
            return record

        return self.journal.run(work, data=name, size=size, method=method, seed=seed, groups=groups, **changes)

    def grid(self) -> np.ndarray:
        x = self.load("mpg_1d")[0]
        return np.linspace(x.min(), x.max(), 60)

    def sweep(self, axes: plt.Axes, name: str, size: int, method: str, setting: str, values: list) -> None:
        values = values[:2] if self.quick else values
        errors = [[self.run(name, size, method, s, **{setting: v})["error"] for s in self.seeds] for v in values]
        style = {"label": method, "color": COLOURS[method], "marker": "o", "capsize": 3}
        axes.errorbar(values, np.mean(errors, 1), np.std(errors, 1), **style)
        axes.set(xscale="log", ylabel="test MSE")
        axes.set_xticks(values, map(str, values))
        axes.minorticks_off()

    def figure_3(self, panels: list[plt.Axes]) -> None:
        x, y = self.load("mpg_1d")
        panels[0].plot(x, y, ".", color="0.75", label="true pairs")
        panels[0].set(title="(a) MPG-1D, K = 16", xlabel="horsepower, standardised", ylabel="miles per gallon")
        for method, colour in COLOURS.items():
            panels[0].plot(self.grid(), self.run("mpg_1d", 16, method, 0)["curve"], color=colour, label=method)
            self.sweep(panels[1], "mpg_1d", 4, method, "groups", [4, 8, 16, 32, 58])
            self.sweep(panels[2], "abalone", 4, method, "groups", [10, 30, 100, 300])
        panels[1].set(title="(b) MPG-1D, K = 4", xlabel="training groups")
        panels[2].set(title="(c) Abalone, K = 4", xlabel="training groups")
        for axes in panels:
            axes.legend()

    def figure_4(self, panels: list[plt.Axes]) -> None:
        epochs = 20 if self.quick else 300
        for start, colour, label in (("random", ORANGE, "random start"), ("linear", BLUE, "SLR start")):
            for seed in self.seeds:
                loss = self.run("abalone", 8, "SDR", seed, start=start, epochs=epochs, patience=None)["loss"]
                panels[0].plot(loss, color=colour, linewidth=1, label=None if seed else label)
        for refresh in range(100, epochs, 100):
            panels[0].axvline(refresh, color="0.6", linestyle="--", linewidth=1)
        panels[0].set(title="(a) Abalone, K = 8", xlabel="epoch", ylabel="training loss per row", ylim=(1, 7))
        panels[0].legend()
        self.sweep(panels[1], "abalone", 8, "SDR", "units", [2, 5, 20, 50])
        self.sweep(panels[2], "abalone", 8, "SDR", "learning_rate", [0.0003, 0.001, 0.01, 0.1])
        panels[1].set(title="(b) Hidden units", xlabel="units")
        panels[2].set(title="(c) Learning rate", xlabel="learning rate")


def main() -> None:
    experiments = Experiments()
    for number, draw in ((3, experiments.figure_3), (4, experiments.figure_4)):
        figure, panels = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
        draw(panels)
        path = f"{experiments.journal.stem}-{number}.png"
        figure.savefig(path, dpi=90)
        print("wrote", path)


if __name__ == "__main__":
    main()
