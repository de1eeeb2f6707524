"""One line of progress for a long fit, in a terminal or a notebook."""

from __future__ import annotations

import sys
import time
from typing import Any

_QUIET_SECONDS = 2.0


class Progress:
    """``show=None`` shows the line to a person who has waited two seconds, and never to a log."""

    def __init__(self, show: bool | None) -> None:
        watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._show = watched if show is None else show
        self._from = time.monotonic() + (_QUIET_SECONDS if show is None else 0)
        self._bar: Any = None
        self._stage: tuple[str, float | None] = ("", None)
        self._done = 0.0

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def begin(self, stage: str, total: float | None = None) -> None:
        self._close()
        self._stage, self._done = (stage, total), 0.0
        self.advance(0)

    def advance(self, amount: float) -> None:
        self._done += amount
        if not self._show or time.monotonic() < self._from:
            return
        stage, total = self._stage
        if self._bar is None:
            from tqdm import tqdm

            layout = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {elapsed}"
            self._bar = tqdm(desc=stage, total=total, leave=False, bar_format=layout, miniters=0)
        self._bar.update(min(self._done, total or self._done) - self._bar.n)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
