"""Shows a model's download and conversion on stderr."""

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn


class Display:
    """A line for each step, and in a terminal or notebook a bar of its bytes."""

    def __init__(self, show_bar: bool) -> None:
        self._console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            DownloadColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._show_bar = show_bar and (self._console.is_terminal or self._console.is_jupyter)
        self._task = self._bar.add_task("")

    def begin(self, step: str, total: int | None) -> None:
        self._console.out(step, highlight=False)
        self._bar.reset(self._task, total=total)
        if self._show_bar:
            self._bar.start()

    def update(self, done: int) -> None:
        self._bar.update(self._task, completed=done)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
