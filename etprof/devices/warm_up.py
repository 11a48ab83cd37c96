"""How many untimed runs come before the timed ones."""

# After other work has emptied the CPU's caches, they were measured to refill in 2 ms.
_LONG_RUN_MS = 80


def runs_needed(last_ms: float) -> int:
    """Return the number of warm-up runs, given how long the last run took (0 if there was none).

    A long run needs no warm-up after its first. Cold caches add little to its time, and one slower
    run in each round hardly moves the median.
    """
    return 0 if last_ms >= _LONG_RUN_MS else 1
