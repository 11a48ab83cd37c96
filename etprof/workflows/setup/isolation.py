"""Runs torch and ExecuTorch without side effects on the user's process."""

import gc
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from etprof import interrupts
from etprof.errors import stage
from etprof.upstream import quiet, toolchain
from etprof.workflows.setup import progress

# Lowering patches the whole process while it works, so only one thread may do it at a time.
_lock = threading.RLock()


@contextmanager
def isolate(steps: int, threads: int | None = None) -> Iterator[progress.Progress]:
    """Show a progress bar in place of the toolchain's output, and restore global state afterwards.

    A call from another thread waits until this one has ended.
    """
    toolchain.check_pair()
    with _lock, interrupts.deferred(), ExitStack() as stack:
        start_step = stack.enter_context(progress.show(steps))
        stack.enter_context(quiet.this_thread())
        # Lowering makes millions of long-lived objects, so run the garbage collector less often.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(20_000, 10, 50)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with stage("Importing torch", f"run `etprof doctor`, or reinstall: {toolchain.INSTALL}"):
            import torch

            from etprof.upstream import shortcuts

            stack.enter_context(shortcuts.take("import"))
        toolchain.load_runtime_library()
        # Most objects that exist by now belong to modules, so the garbage collector can skip them.
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())  # with gradients on, a KV cache fails to lower
        torch.set_num_threads(threads or torch.get_num_threads())
        yield start_step
