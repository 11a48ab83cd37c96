"""The flow that etprof replaces, with ExecuTorch's and PyTorch's own tools alone."""

from pathlib import Path

import torch

RUNS = 50


def lowered(model, args, kwargs=None, int8=False, etrecord=True):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    with torch.no_grad():
        exported = torch.export.export(model, args, kwargs)
        if int8:
            import executorch.kernels.quantized  # noqa: F401
            from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
            from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

            config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
            prepared = prepare_pt2e(
                exported.module(), xnnpack.XNNPACKQuantizer().set_global(config)
            )
            prepared(*args, **kwargs or {})
            exported = torch.export.export(convert_pt2e(prepared), args, kwargs)
        partitioners = [XnnpackPartitioner()]
        return to_edge_transform_and_lower(
            exported, partitioner=partitioners, generate_etrecord=etrecord
        ).to_executorch()


def runtime_module(buffer, **options):
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)
    return portable_lib._load_for_executorch_from_buffer(buffer, **options)


def profile(model, x, folder: Path):
    """On one thread, as etprof's default is."""
    from executorch.devtools import Inspector

    torch.set_num_threads(1)
    record, timings, debug, buffer = (
        str(folder / name) for name in ("record", "timings", "debug", "buffer")
    )
    program = lowered(model, (x,))
    program.save(str(folder / "model.pte"))
    program.get_etrecord().update_representative_inputs([x])
    program.get_etrecord().save(record)

    traced = runtime_module(program.buffer, enable_etdump=True)
    for _ in range(RUNS):
        traced.forward([x])
    traced.write_etdump_result_to_file(timings)
    del traced
    logged = runtime_module(program.buffer, enable_etdump=True, debug_buffer_size=1 << 24)
    logged.forward([x])
    logged.write_etdump_result_to_file(debug, buffer)
    del logged, program

    Inspector(etdump_path=timings, etrecord=record).to_dataframe()
    Inspector(etdump_path=debug, etrecord=record, debug_buffer_path=buffer).calculate_numeric_gap(
        "SNR"
    )
    with (
        torch.no_grad(),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as eager,
    ):
        for _ in range(RUNS):
            model(x)
    eager.key_averages().table()
