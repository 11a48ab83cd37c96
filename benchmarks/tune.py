"""Tunes static int8 all-MiniLM-L6-v2 to 18 dB, and prints how long that took and what it found."""

import time

from transformers import AutoModel, AutoTokenizer

import etprof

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
    batches = [
        dict(tokenizer(text, padding="max_length", max_length=32, return_tensors="pt"))
        for text in SENTENCES
    ]
    return AutoModel.from_pretrained(MINILM).eval(), batches


if __name__ == "__main__":
    model, batches = minilm()
    start = time.perf_counter()
    tuned = etprof.tune(model, kwargs=batches[0], calibration=batches, min_sqnr_db=18)
    linears = tuned.layers.query("op == 'linear'")["precision"]
    print(f"tune took {time.perf_counter() - start:.0f} s.")
    print(f"{linears.eq('quantized').sum()} of {len(linears)} Linears are in int8.")
    print(
        tuned.trials.dropna(subset="et_ms").drop(columns="keep_float").to_string(),
        tuned.recipe,
        sep="\n",
    )
