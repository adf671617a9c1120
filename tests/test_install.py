import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# It logs each call, and fails those that match REFUSED.
PIP = 'echo "$*" >> calls; ! echo "$*" | grep -qE -e "$REFUSED"'
DISTRIBUTIONS = {"pyro": "pyro-ppl", "sklearn": "scikit-learn"}
STEPS = {"--no-index": "local", "--index-url": "cpu", "--editable": "package", "torch==": "usual"}


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@pytest.mark.parametrize(
    ("system", "has_gpu", "refused", "settings", "expected"),
    [
        ("Linux", False, "no-index", [], ["local", "cpu"]),
        ("Linux", False, "nothing", [], ["local"]),
        ("Linux", False, "no-index|index-url", [], ["local", "cpu"]),
        ("Linux", False, "nothing", ["TORCH_CPU_INDEX="], []),
        ("Linux", True, "nothing", [], []),
        ("Darwin", False, "nothing", [], []),
    ],
    ids=["no GPU", "a wheel at hand", "no way to the index", "turned off", "a GPU", "a Mac"],
)
def test_the_demo_takes_torch_without_cuda_if_there_is_no_gpu(system, has_gpu, refused, settings, expected, tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    script(tmp_path / "bin" / "uname", f"echo {system}")
    script(tmp_path / "bin" / "nvidia-smi", "true" if has_gpu else "false")
    script(tmp_path / ".venv" / "bin" / "pip", PIP)
    script(tmp_path / ".venv" / "bin" / "pyro-shuffle", "echo the demo ran")
    variables = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}", "REFUSED": refused}
    command = ["make", "demo", "PYTHON=true", *settings]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
    calls = (tmp_path / "calls").read_text().splitlines()
    steps = [next(step for flag, step in STEPS.items() if flag in call) for call in calls]
    assert steps == [*expected, "usual", "package"] and calls[-1].endswith(" .")
    assert ("brings CUDA" in done.stdout) == ("index-url" in refused) and "the demo ran" in done.stdout


def test_every_import_is_a_declared_dependency():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    declared = set(map(plain, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    imported = set()
    for path in (ROOT / "pyro_shuffle").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    # Triton comes with torch's CUDA build, and is used only on a GPU.
    others = imported - sys.stdlib_module_names - {"pyro_shuffle", "triton"}
    assert "torch" in others and {DISTRIBUTIONS.get(name, plain(name)) for name in others} <= declared
