"""Command-line options and a journal of finished runs, so that a benchmark resumes where it stopped."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch


def options(description: str, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the folder with the data sets' CSV files")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/runs"), help="where results are kept")
    parser.add_argument("--quick", action="store_true", help="a small part, to check that it works")
    parser.add_argument("--device", default="cpu")
    return parser


class Journal:
    """One line of JSON for each finished run. Delete the file to start again."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        torch.set_num_threads(1)
        arguments.out.mkdir(parents=True, exist_ok=True)
        self.stem = arguments.out / f"{name}{'-quick' if arguments.quick else ''}-{arguments.device}"
        self.path = self.stem.with_suffix(".jsonl")
        self._device = arguments.device
        text = self.path.read_text() if self.path.exists() else ""
        whole = text[: text.rfind("\n") + 1]
        if whole != text:  # a kill cut the last line short
            self.path.write_text(whole)
        self.records = [json.loads(line) for line in whole.splitlines()]

    @staticmethod
    def clock(device: str) -> float:
        """With one thread, processor time is the time that a run would take on an idle machine."""
        return time.process_time() if device == "cpu" else time.perf_counter()

    def run(self, work: Callable[[], dict], **key: object) -> dict:
        """The record of `key`, made by `work` unless the journal has it."""
        for record in self.records:
            if record["key"] == key:
                return record
        start = self.clock(self._device)
        record = {"key": key, **work(), "seconds": self.clock(self._device) - start}
        self.records.append(record)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(key, f"{record['seconds']:.1f} s", flush=True)
        return record

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame([{**record["key"], **record} for record in self.records]).drop(columns="key")


def markdown(frame: pd.DataFrame) -> str:
    lines = [list(frame.columns), ["---"] * frame.shape[1], *frame.to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def as_table(records: list[dict]) -> pd.DataFrame:
    """Records as they are, each after its key, with whole seconds."""
    rows = [record["key"] | record | {"seconds": round(record["seconds"])} for record in records]
    return pd.DataFrame(rows, dtype=object).drop(columns="key")
