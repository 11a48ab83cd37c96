"""How many untimed runs come before the timed ones."""

# After other work has emptied the CPU's caches, they were measured to refill in 2 ms.
_LONG_RUN_MS = 80
# With warm caches only a profiler has to start up, so a run of this share of that time is long.
_WARM_SHARE = 1 / 8


def runs_needed(last_ms: float, are_caches_warm: bool = False) -> int:
    """Return the number of warm-up runs, given how long the last run took (0 if there was none).

    A long run needs no warm-up after its first. Cold caches add little to its time, and one slower
    run in each round hardly moves the median.
    """
    long_ms = _LONG_RUN_MS * _WARM_SHARE if are_caches_warm else _LONG_RUN_MS
    return 0 if last_ms >= long_ms else 1
