"""XNNPACK, whose blob is a graph, and whose events are that graph's kernels."""

from etprof.delegates.reader import DelegateReader


class XnnpackReader(DelegateReader):
    backend = "xnnpack"
    title = "XNNPACK"
    tick_ms = 0.001
    makes_up_starts = True
