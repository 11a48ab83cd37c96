"""`optimize_generation` on SmolLM2. Prints the table of "Optimize" in docs/language-models.md.

python benchmarks/optimize_generation.py [--layers N] [--keep FOLDER]

The goal is the smallest program with a KL of at most 0.1. It should be a fifth smaller than
int8-dynamic with an int8 embedding, keep that KL on prompts that the search was not given, and be
found in at most six times the CPU time of one default profile.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from bench_jobs import cpu_seconds

import etprof

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import language_models as lm

MOST_KL, MOST_SIZE, MOST_PROFILES = 0.1, 0.8, 6
NEW_TOKENS = 32
HELD_OUT = [
    "How do I boil an egg?",
    "What is a prime number?",
    "Write a short poem about autumn.",
    "Who was Napoleon?",
    "What is the difference between a list and a tuple?",
    "Plan a weekend in Lisbon.",
    "Why do cats purr?",
    "Rewrite this politely: send me the report now.",
    "What is 17 times 6?",
    "How does a vaccine work?",
    "Suggest a name for a bakery.",
    "Summarize the story of Cinderella.",
]


def held_out_prompts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm.SMOLLM2)
    chats = [[{"role": "user", "content": question}] for question in HELD_OUT]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def timed(function, *args, **kwargs):
    start = cpu_seconds()
    result = function(*args, **kwargs)
    return result, cpu_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="keep only this many of the 30 blocks")
    parser.add_argument("--keep", type=Path, help="a folder for the result and its program")
    arguments = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    torch.set_num_threads(1)
    model, prompts = lm.pretrained(lm.SMOLLM2, arguments.layers), lm.chats()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        goal = {"at_most": {"kl": MOST_KL}, "minimize": "size"}
        best, search_s = timed(etprof.optimize_generation, model, prompts, **goal, out=folder)
        best.save(folder / "best.json")
        print(best, f"\nThe search took {search_s:.0f} CPU seconds.\n", file=sys.stderr)

        # A plain loop measures the held-out prompts, with nothing of etprof's.
        print("| Program | .pte | KL | KL, held out | Top-1 agreement, held out |")
        print("|---|--:|--:|--:|--:|")
        held_out_kl = {}
        for name in best.candidates:
            run = best.candidates[name]
            if run.recipe.format.is_float32:
                continue
            quality = lm.PlainLoop(run.artifacts.pte).quality(model, held_out_prompts(), NEW_TOKENS)
            held_out_kl[name] = quality["kl"]
            size = f"{run.summary['pte_bytes'] / 2**20:.1f} MiB"
            figures = f"{run.summary['kl']:.3f} | {quality['kl']:.3f}"
            print(f"| {name} | {size} | {figures} | {quality['top1_agreement']:.1%} |", flush=True)

    _, profile_s = timed(etprof.profile_generation, model, prompts)
    table = best.candidates.table
    size = best.summary["pte_bytes"] / table["pte_bytes"]["int8-dynamic, embedding_bits=8"]
    kl = held_out_kl[table.index[table["chosen"].eq(True)][0]]
    print(f"\nSize against int8-dynamic: {size:.3f} (at most {MOST_SIZE})")
    print(f"KL on held-out prompts: {kl:.3f} (at most {MOST_KL})")
    print(
        f"Search time: {search_s:.0f} s, {search_s / profile_s:.1f} times a profile's "
        f"{profile_s:.0f} s (at most {MOST_PROFILES})"
    )
    is_met = size <= MOST_SIZE and kl <= MOST_KL and search_s <= MOST_PROFILES * profile_s
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
