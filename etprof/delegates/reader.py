"""The interface of a delegate's reader, which is also the reader of a delegate that has none."""


class DelegateReader:
    """What one delegate's blob and events mean. A subclass overrides what it knows better."""

    backend = ""  # its name in the tables
    title = ""  # its name in a sentence
    tick_ms = 0.0  # the step of the clock that times its kernels; 0 if too fine to matter
    makes_up_starts = False  # it reports only durations, and lays its kernels end to end
    npu_event = ""  # how the name ends of the event that waits for its NPU, if it has one
