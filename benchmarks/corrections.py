"""What the corrections gain, on the runtime and on held-out data. docs/cures.md quotes it.

python benchmarks/corrections.py [--runs N] [PART ...]

equalize  a model with one channel 300 times too wide, on XNNPACK and on an Ethos-U55
language  SmolLM2 at 8da4w, plain and with rotate and gptq

The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from pathlib import Path

from generation import MIB, table

import etprof

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import language_models as lm
from wide_models import outlier_blocks

BLOCKS, GAIN, MOST_LOSS_DB = 6, 300, 3
BACKENDS = ("xnnpack", "ethos-u55-128")


def int8_profile(gain, backend, runs, corrections=()):
    model, batches = outlier_blocks(gain, BLOCKS, planted=BLOCKS // 2)
    recipe = etprof.Recipe("int8", backend, corrections=corrections)
    data = {"calibration": batches[:24], "samples": batches[24:]}
    return etprof.profile(model, batches[0], recipe=recipe, runs=runs, **data)


def int8_macs_pct(profile):
    """The share of the MACs whose layers have a quantized result."""
    layers = profile.layers
    is_int8 = layers["layer"].isin(profile.quantization["layer"])
    return 100 * layers["macs"][is_int8].sum() / layers["macs"].sum()


def equalize(runs):
    rows, is_met = [], True
    for backend in BACKENDS:
        unplanted, planted = (int8_profile(gain, backend, runs) for gain in (1, GAIN))
        equalized = int8_profile(GAIN, backend, runs, ["equalize"])
        sqnrs = [each.summary["sqnr_db"] for each in (unplanted, planted, equalized)]
        share = int8_macs_pct(equalized)
        is_met &= sqnrs[2] > sqnrs[0] - MOST_LOSS_DB and round(share, 6) == 100
        rows.append([backend, *(f"{each:.1f} dB" for each in sqnrs), f"{share:.0f}%"])
    table(["int8", "No wide channel", "Wide channel", "With `equalize`", "MACs in int8"], rows)
    return is_met


def language(runs):
    model, rows, results = lm.pretrained(lm.SMOLLM2), [], []
    for corrections in ([], ["rotate", "gptq"]):
        recipe = etprof.Recipe("8da4w", options={"embedding_bits": 8}, corrections=corrections)
        start = time.process_time()
        run = etprof.profile_generation(model, lm.chats(), recipe=recipe, runs=runs, errors=False)
        summary = run.summary
        results.append((summary["kl"], summary["pte_bytes"], run.decode.kernels["name"].tolist()))
        rows.append(
            [
                " and ".join(corrections) or "Plain",
                f"{summary['kl']:.3f}",
                f"{summary['top1_agreement']:.1%}",
                f"{summary['pte_bytes'] / MIB:.1f} MiB",
                f"{summary['decode_tokens_per_s']:.1f}",
                f"{time.process_time() - start:.0f} s",
            ]
        )
    headings = ["KL", "Top-1 agreement", ".pte", "Tokens a second", "CPU time of the profile"]
    table(["SmolLM2 at 8da4w", *headings], rows)
    (plain_kl, plain_bytes, plain_kernels), (kl, size, kernels) = results
    print(f"\nThe two programs run {'the same' if kernels == plain_kernels else 'OTHER'} kernels.")
    return kl <= plain_kl / 2 and size <= 1.001 * plain_bytes and kernels == plain_kernels


PARTS = {"equalize": equalize, "language": language}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=" or ".join(PARTS))
    parser.add_argument("--runs", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    missed = [name for name in arguments.parts or PARTS if not PARTS[name](arguments.runs)]
    sys.exit(f"Missed the target: {', '.join(missed)}" if missed else 0)
