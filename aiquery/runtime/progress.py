"""The progress line, and each statement's closing line. They go to stderr, in a terminal or a notebook."""

import asyncio
import logging
import shutil
import sys
import time
from collections.abc import Callable

from aiquery.client.caller import Activity
from aiquery.endpoints.prices import dollars
from aiquery.runtime.summary import Summary

logger = logging.getLogger("aiquery")

_REDRAW_SECONDS = 0.25
_QUIET_SECONDS = 1.0


class Progress(Activity):
    """Counts from the start of a statement. Statements that overlap share the line."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.holds_summaries = False
        """Set by a caller that says when its statements end. Their closing lines then go to a pipe too."""
        self._latest: Summary | None = None
        self._open: dict[Summary, None] = {}
        self._ending: asyncio.TimerHandle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._drawn = 0
        self._reset()

    @property
    def visible(self) -> bool:
        return self._enabled and sys.stderr is not None and (_in_notebook() or sys.stderr.isatty())

    def count(self, completed: bool) -> None:
        self.done += completed
        self.failed += not completed

    def outage_began(self, name: str, since: str, cause: str) -> None:
        self._down_since[name] = since
        if not self.visible:
            super().outage_began(name, since, cause)

    def outage_ended(self, name: str, is_back: bool) -> None:
        self._down_since.pop(name, None)
        super().outage_ended(name, is_back)

    def watch(self, summary: Summary, in_flight: Callable[[], int], idle: Callable[[], bool]) -> None:
        """Redraw the line until the work is done. Engines do not say when that is, so a pause counts as the end."""

        def redraw() -> None:
            if idle():
                self.rest()
            else:
                # A slow first call may be a download, which draws its own progress.
                if in_flight() or self.done or self.failed or self._down_since:
                    self._draw(self.line(in_flight()))
                self._timer = loop.call_later(_REDRAW_SECONDS, redraw)

        def sum_up_if_quiet(rows: int | None) -> None:
            now = sum(summary.rows for summary in self._open) if idle() else None
            if now is None or now != rows:
                self._ending = loop.call_later(_QUIET_SECONDS, sum_up_if_quiet, now)
            else:
                self.sum_up()

        loop = asyncio.get_running_loop()
        if summary is not self._latest and idle():
            self.sum_up()
            self._latest = summary
            self._reset()
        self._open[summary] = None
        if self._timer is None and self.visible:
            self._timer = loop.call_later(_REDRAW_SECONDS, redraw)
        if self._ending is None and not self.holds_summaries:
            self._ending = loop.call_later(_QUIET_SECONDS, sum_up_if_quiet, None)

    def sum_up(self) -> None:
        """Give the closing line of each statement that has had rows since the last."""
        if self._ending:
            self._ending.cancel()
        summaries, self._open, self._ending = self._open, {}, None
        for summary in (summary for summary in summaries if summary.is_news):
            summary.is_news = False
            logger.info("%s", summary)
            if self.visible or (self._enabled and self.holds_summaries):
                self.rest()
                self._draw("")
                print(summary, file=sys.stderr, flush=True)

    def rest(self) -> None:
        """A notebook keeps the last line. A terminal gets it back for the query's own output."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            self._draw(self.line(0) if _in_notebook() else "")

    def line(self, in_flight: int) -> str:
        rate = (self.done + self.failed) / max(time.monotonic() - self._began, 1e-3)
        reused = f"{self.reused:,} reused, " if self.reused else ""
        cost = "" if self.cost is None else f"{dollars(self.cost)}, "
        down = "".join(
            f"'{name}' is down since {since}, waiting. " for name, since in self._down_since.items()
        )
        return (
            f"{down}{self.done:,} done, {self.failed:,} failed, {in_flight:,} in flight, {self.retried:,} retried, "
            f"{reused}{self.tokens:,} tokens, {cost}{rate:,.1f}/s"
        )

    def say(self, message: str) -> None:
        if self.visible:
            self._draw("")
            print(message, file=sys.stderr, flush=True)

    def _reset(self) -> None:
        self.done = self.failed = self.retried = self.reused = self.tokens = 0
        self.cost = None
        self._down_since: dict[str, str] = {}
        self._began = time.monotonic()

    def _draw(self, line: str) -> None:
        if not _in_notebook():
            line = line[: shutil.get_terminal_size().columns - 1]
        if line or self._drawn:
            sys.stderr.write(f"\r{line:<{self._drawn}}" + ("" if line else "\r"))
            sys.stderr.flush()
        self._drawn = len(line)


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")
