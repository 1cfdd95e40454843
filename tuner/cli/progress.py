"""Shows progress on standard error, as a bar on a terminal and as plain lines in a log.

Both classes implement `tuner.search.request.Progress`, which the search calls as it works.
"""

import os
import sys
import time

from tqdm import tqdm
from typing_extensions import Never

from tuner.cli.terminal import folded
from tuner.search.outcome import Change, Outcome
from tuner.values import counted

# While kernels compile, a log gets a line only after this long without any other line.
LINE_INTERVAL_S = 20


class PlainProgress:
    """Prints a line for each finished shape, which suits a log."""

    def __init__(self) -> None:
        self._started = self._last_line = time.monotonic()
        self._done = self._total = self._resumed = 0

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)
        self._last_line = time.monotonic()

    def start(self, shapes: int) -> None:
        self._started, self._total = time.monotonic(), shapes
        self._done = self._resumed = 0

    def compiled(self, done: int, total: int) -> None:
        if done < total and time.monotonic() - self._last_line > LINE_INTERVAL_S:
            self.note(f"Compiled {done} of {counted(total, 'kernel')} so far.")

    def finished(self, outcome: Outcome) -> None:
        if outcome.change is Change.LEFT:  # the budget ran out before this shape
            return
        self._done += 1
        # A shape that an interrupted run had finished takes no time, so it is left out of the mean.
        if outcome.change is Change.RESUMED:
            self._resumed += 1
        tuned = self._done - self._resumed
        mean_s = (time.monotonic() - self._started) / tuned if tuned else 0
        left_s = mean_s * (self._total - self._done)
        estimate = f", about {left_s:.0f} s left" if left_s >= 1 else ""
        self.note(f"[{self._done}/{self._total}{estimate}] {outcome.problem}: {outcome.change}")

    def close(self) -> None:
        pass


class BarProgress:
    """Draws a progress bar on a terminal."""

    def __init__(self) -> None:
        self._bar: tqdm[Never] | None = None

    def note(self, text: str) -> None:
        tqdm.write(folded(text), file=sys.stderr)

    def start(self, shapes: int) -> None:
        self.close()
        self._bar = tqdm(total=shapes, unit="shape", leave=False, smoothing=0, dynamic_ncols=True)

    def compiled(self, done: int, total: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"compiled {done}/{total}")

    def finished(self, outcome: Outcome) -> None:
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def open_progress() -> PlainProgress | BarProgress:
    """Returns a progress bar on a terminal, and plain lines in a log or in CI."""
    return BarProgress() if sys.stderr.isatty() and not os.environ.get("CI") else PlainProgress()
