"""The limits on size. Each is checked before the memory is asked for."""

from pyro_shuffle.errors import DataError

MAX_TEXT_BYTES = 500_000_000
MAX_WORKBOOK_BYTES = 50_000_000
MAX_ROWS = 20_000_000
MAX_CELLS = 250_000_000  # 2 GB in float64

MAP_IT = "For more, save x with numpy.save and give ps.Data the result of numpy.load(path, mmap_mode='r')."


def check_size(what: str, rows: int, columns: int, advice: str) -> None:
    if rows > MAX_ROWS:
        raise DataError(f"{what} has {rows:,} rows, above the limit of {MAX_ROWS:,}. Fit a sample of the groups.")
    if rows * columns > MAX_CELLS:
        raise DataError(
            f"{what} has {rows:,} rows of {columns:,} values, above the limit of {MAX_CELLS:,} values. {advice}"
        )
