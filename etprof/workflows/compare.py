"""`etprof.compare`: several recipes of one model, timed in turns against one float baseline."""

from typing import Any

from etprof.analysis.comparison import variants
from etprof.capture import timing, toolchain
from etprof.formats.files import FilePath
from etprof.results.comparison import Comparison


def compare(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    recipes: Any = variants.DEFAULT,
    backend: Any = None,
    calibration: Any = None,
    samples: Any = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    metrics: Any = None,
    clock_hz: float | None = None,
    sram_budget: int | None = None,
    torch_compile: bool = False,
) -> Comparison:
    """Profile a float model with each of `recipes`: a list, or a mapping from a variant's name to its recipe.

    A variant that fails keeps its row, with the cause. `backend` is for the recipes that name none. With
    `torch_compile=True` the compiled model is timed too. The other arguments are those of `etprof.profile`.
    """
    named, threads = variants.named(recipes), timing.check(runs, threads)
    with toolchain.session(2 * len(named) + 3, threads) as progress:
        from etprof.capture import inputs
        from etprof.workflows import compare_variants, from_model, measure

        request = from_model.Request(
            example=inputs.example(args, kwargs),
            backend=backend,
            options={k: v for k, v in {"clock_hz": clock_hz, "sram_budget": sram_budget}.items() if v is not None},
            calibration=calibration,
            samples=samples,
            dynamic_shapes=dynamic_shapes,
            threads=threads,
            runs=runs,
            out=out,
            metrics=measure.named_metrics(metrics),
            progress=progress,
        )
        return Comparison(compare_variants.measured(model, named, request, torch_compile))
