"""Checks the figures on pretrained models that docs/performance.md states, and prints them.

Usage: pretrained.py [resnet] [minilm] [tune].
"""

import sys
import time
from pathlib import Path

from transformers import AutoModel, AutoTokenizer

import etprof

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from demo import PHOTOS, photo, timm

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at six, whatever the weather.",
    "A profiler shows where a model spends its time on a small device.",
    "She bought apples, pears and a loaf of bread at the market.",
    "Interest rates rose again after the central bank met on Tuesday.",
    "A storm is expected to reach the coast by early morning.",
    "He tuned the old piano before the evening concert began.",
    "Children played football in the park until it was dark.",
    "The recipe calls for two eggs and a cup of flour.",
]


def minilm():
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    batches = [dict(tokenizer(text, padding="max_length", max_length=32, return_tensors="pt")) for text in SENTENCES]
    return AutoModel.from_pretrained(MINILM).eval(), batches


def rows(name, comparison):
    for recipe in comparison.table.index:
        profile = comparison[recipe]
        summary, layers = profile.summary, profile.layers
        heavy = layers[layers["op"].isin(["conv2d", "linear"])]
        assert heavy[["et_ms", "torch_ms", "sqnr_db"]].notna().all().all()
        unaccounted = 100 * layers["et_ms"].iloc[-1] / summary["traced_ms"]
        errors = ", ".join(sorted({*profile.findings.query("severity == 'error'")["code"]})) or "none"
        cells = summary["et_ms"], summary["torch_ms"], summary["attributed_pct"], unaccounted, summary["sqnr_db"]
        figures = " | ".join(f"{cell:.1f}" for cell in (*cells, layers["sqnr_db"].min()))
        print(f"| {name} | {recipe} | {figures} | {errors} |", flush=True)


def main(parts):
    print(
        "| Model | Recipe | `et_ms` | `torch_ms` | Attributed, % | Unaccounted, % "
        "| Output, dB | Worst layer, dB | Errors |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|---|")
    if "resnet" in parts:
        model, photos = timm.create_model("resnet18.a1_in1k", pretrained=True), [photo(name) for name in PHOTOS]
        recipes = ["fp32", "fp16", "int8", "int8-per-tensor"]
        rows("ResNet-18", etprof.compare(model.eval(), photos[0], recipes=recipes, calibration=photos))
    model, batches = minilm()
    if "minilm" in parts:
        recipes = ["fp32", "int8-dynamic", "8da4w"]
        rows("all-MiniLM-L6-v2", etprof.compare(model, kwargs=batches[0], recipes=recipes, calibration=batches))
    if "tune" in parts:
        start = time.perf_counter()
        tuned = etprof.tune(model, kwargs=batches[0], calibration=batches, min_sqnr_db=18)
        linears = tuned.layers.query("op == 'linear'")["precision"]
        print(
            f"\ntune took {time.perf_counter() - start:.0f} s, "
            f"and left {linears.eq('quantized').sum()} of {len(linears)} Linears in int8."
        )
        print(tuned.trials.dropna(subset="et_ms").drop(columns="keep_float").to_string(), tuned.recipe, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or ["resnet", "minilm", "tune"])
