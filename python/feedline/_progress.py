"""The progress bar of a long job, on a terminal or in a notebook."""

import datetime
import shutil
import sys

_BAR = 20


def show(label: str, done: int, done_before: int, total: int | None, seconds: float, last: bool) -> None:
    out = sys.stderr
    if out is None or not (out.isatty() or type(out).__module__.startswith("ipykernel")):
        return
    rate = (done - done_before) / seconds
    text = f"{done:,} rows, {rate:,.0f} rows/s"
    if total:
        filled = _BAR * done // total
        left = datetime.timedelta(seconds=round(min((total - done) / rate, 1e9))) if rate > 0 else "?"
        text = f"[{'#' * filled:.<{_BAR}}] {done:,}/{total:,}, {rate:,.0f} rows/s, {left} left"
    # A line that wraps could not be overwritten.
    width = shutil.get_terminal_size().columns - 1
    line = f"{label} {text}" if len(label) + len(text) < width else text
    out.write(f"\r{line:<{width}.{width}}" + "\n" * last)
    out.flush()
