"""Files of every format version still open, whole. They are never rewritten once their version is released.

For a new version, `python tests/test_saved_formats.py` adds its files.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from test_saving import CASES, EXTRAS, TABLE, X

import pyro_shuffle as ps
from pyro_shuffle.saved.fit import VERSION

FOLDER = Path(__file__).parent / "saved"


def answers(result):
    x = (TABLE if result.fit.rows.names.encoding else X)[:3]
    matches = result.matches()
    return {
        "numbers": {
            "predict": result.predict(x, {name: value[:3] for name, value in EXTRAS.items()}).tolist(),
            "summary": result.summary()["mean"][:8].tolist(),
            "matches": matches["probability"][:3].tolist(),
        },
        "text": {
            "labels": [str(label) for label in matches.iloc[0, :3]],
            "findings": list(map(str, result.diagnose())),
            "plan": str(result.plan),
        },
    }


def test_the_current_version_has_files():
    assert list(FOLDER.glob(f"v{VERSION}-*.nc"))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.nc")), ids=lambda path: path.stem)
def test_an_earlier_file_gives_its_answers(path, device):
    result, expected = ps.load(path, device=device), json.loads(path.with_suffix(".json").read_text())
    found = answers(result)
    assert found["text"] == expected["text"]
    for name, numbers in expected["numbers"].items():
        np.testing.assert_allclose(found["numbers"][name], numbers, rtol=1e-8, err_msg=name)
    assert len(result.linkages(2)) == 2 * len(result.linkages())
    assert not np.isnan(result.impute()).any()


if __name__ == "__main__":
    warnings.simplefilter("ignore", ps.FitWarning)
    FOLDER.mkdir(exist_ok=True)
    for case in ("mcmc", "linked", "networks", "gated"):
        fitted = ps.fit(*CASES[case][:3], seed=1, progress=False)
        (FOLDER / f"v{VERSION}-{case}.json").write_text(json.dumps(answers(fitted), indent=1) + "\n")
        fitted.save(FOLDER / f"v{VERSION}-{case}.nc")
