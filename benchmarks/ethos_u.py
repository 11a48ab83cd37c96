"""Checks the layer table against Vela's summary: ResNet-18 and MobileNetV2, on a U55 and a U85.

    python benchmarks/ethos_u.py

The reference is a second lowering with Arm's tools alone, and the summary CSV that Vela writes
there. The weights are random and seeded: cycles depend a little on how well weights compress, and
SRAM hardly at all.
"""

import contextlib
import csv
import io
import itertools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODELS = ("resnet18", "mobilenet_v2")
NPUS = ("ethos-u55-128", "ethos-u85-256")


def build(name):
    import torch
    import torchvision

    torch.manual_seed(0)
    return getattr(torchvision.models, name)().eval(), (torch.randn(1, 3, 224, 224),)


def stock(name, npu):
    """Vela's total cycles and SRAM bytes, with nothing of etprof's in the way."""
    with Path(os.devnull).open("w") as quiet, contextlib.redirect_stdout(io.StringIO()):
        os.dup2(quiet.fileno(), 1)
        import torch
        from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
        from executorch.backends.arm.quantizer import (
            EthosUQuantizer,
            get_symmetric_quantization_config,
        )
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        model, args = build(name)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            spec = EthosUCompileSpec(npu).dump_intermediate_artifacts_to(folder)
            quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
            prepared = prepare_pt2e(
                torch.export.export(model, args).module(check_guards=False), quantizer
            )
            prepared(*args)
            to_edge_transform_and_lower(
                torch.export.export(convert_pt2e(prepared), args),
                partitioner=[EthosUPartitioner(spec)],
                compile_config=EdgeCompileConfig(_check_ir_validity=False),
            )
            (summary,) = csv.DictReader(
                next(Path(folder).rglob("*_summary_*.csv")).read_text().splitlines()
            )
    return float(summary["cycles_total"]), float(summary["sram_memory_used"]) * 1024


def main():
    import etprof

    print(
        "| Model | NPU | Vela's cycles | Sum of rows | In transposes | Attributed "
        "| Vela's SRAM | SRAM peak | Peak at |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|---|")
    failed = False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name, npu in itertools.product(MODELS, NPUS):
            reference = pool.submit(stock, name, npu)
            profile = etprof.profile(*build(name), backend=npu, runs=1, threads=1)
            cycles, sram = reference.result()
            summary, rows = profile.summary, profile.layers[profile.layers["op"] != "unaccounted"]
            total = rows["et_cycles"].sum()
            moved = rows.loc[rows["op"] == "transpose", "et_cycles"].sum()
            fullest = rows.loc[rows["sram_bytes"].idxmax()]
            print(
                f"| {name} | {npu} | {cycles:,.0f} | {total:,.0f} | {100 * moved / total:.1f}% "
                f"| {summary['attributed_pct']:.1f}% | {sram / 1024:,.1f} KiB "
                f"| {summary['sram_peak_bytes'] / 1024:,.1f} KiB "
                f"| `{fullest['near'] or fullest['layer']}` |",
                flush=True,
            )
            right = abs(total / cycles - 1) <= 0.01 and summary["attributed_pct"] >= 98
            failed |= not (
                right and summary["sram_peak_bytes"] == sram and rows["sqnr_db"].notna().any()
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
