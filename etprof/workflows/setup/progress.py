"""The progress bar. It is plain text, because a widget in a saved notebook reopens as an error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from etprof import errors
from etprof.model import notebook

Progress = Callable[[str], None]  # called with each step's name as the step starts

_LAYOUT = "{desc} {bar} {n}/{total} [{elapsed}]"
_TICK_SECONDS = 1
_CELL_COLUMNS = 72


class _CellLine:
    """A stream that shows only its latest line, in a notebook's cell."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if not text.strip("\r"):
            return
        line = {"text/plain": text.strip()}
        if self._handle is None:
            self._handle = display(line, raw=True, display_id=True)
        else:
            self._handle.update(line, raw=True)


class _Bar(tqdm):
    """A bar that is drawn only by `draw`.

    tqdm's own `refresh` takes a lock that all bars share, and never releases it if a
    KeyboardInterrupt arrives while it writes. Every later bar on another thread would then hang.
    """

    monitor_interval = 0  # disables tqdm's monitor thread

    def __init__(self, **options: Any) -> None:
        self._drawing = threading.RLock()
        super().__init__(**options)

    def refresh(self, *args: Any, **kwargs: Any) -> None:
        pass

    def draw(self) -> None:
        with self._drawing:
            super().refresh(nolock=True)


@contextmanager
def show(steps: int) -> Iterator[Progress]:
    """Show a progress bar that counts finished steps, and remove it when the block ends."""
    place: dict[str, Any] = {"file": sys.stderr}
    if hasattr(notebook.shell(), "kernel"):
        place = {"file": _CellLine(), "ncols": _CELL_COLUMNS}
    started, ended = ["Starting"], threading.Event()

    with _Bar(desc=started[0], total=steps, leave=False, bar_format=_LAYOUT, **place) as bar:

        def start_step(name: str) -> None:
            bar.n = min(len(started), steps) - 1
            started.append(name)
            bar.set_description_str(name)
            bar.draw()

        def tick() -> None:
            while not ended.wait(_TICK_SECONDS):
                bar.draw()

        clock = threading.Thread(target=tick, name="etprof progress", daemon=True)
        try:
            bar.draw()
            clock.start()
            yield start_step
        except KeyboardInterrupt as stop:
            errors.show_briefly(stop, f"etprof was stopped at this step: {started[-1]}.")
            raise
        finally:
            ended.set()
            if clock.is_alive():
                clock.join(_TICK_SECONDS)  # interrupts are deferred here, so use a timeout
