"""Language models against the stock tools.

python benchmarks/generation.py [--keep FOLDER] [PART ...]

answers  SmolLM2 and distilgpt2 in fp32 against `generate`; SmolLM2's default recipe against an
         independent calculation, and the recipe that its finding suggests
stock    SmolLM2 cut to 4 layers: the default program against both stock routes, and each one's
         tokens a second against a plain loop
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import etprof
from etprof.measure.time import interleaving

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import language_models as lm

NEW_TOKENS = 32
MIB = 1 << 20
ROUNDS = 3


def table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def default_run(folder, layers):
    """The default profile of the whole model. With --keep, it is made only once."""
    saved = folder / "default.json"
    if not saved.exists():
        model = lm.pretrained(lm.SMOLLM2, layers)
        etprof.profile_generation(model, lm.chats(), lm.SMOLLM2, out=folder).save(saved)
    return etprof.load(saved)


def answers(folder, layers):
    import transformers

    gpt2 = transformers.AutoTokenizer.from_pretrained(lm.DISTILGPT2)
    model, rows = lm.pretrained(lm.SMOLLM2, layers), []
    for each, prompt in (
        (lm.pretrained(lm.DISTILGPT2), gpt2.encode("The history of the city begins")),
        (model, lm.chats()[0]),
    ):
        run = etprof.profile_generation(each, prompt, recipe="fp32", errors=False)
        written = run.text["et_ids"][0]
        same = written == lm.greedy(each, prompt, NEW_TOKENS)
        rows.append([run.title, len(written), "yes" if same else "NO", f"{run.summary['kl']:.1e}"])
    table(["fp32", "Tokens", "The same as `generate`", "KL"], rows)

    run = default_run(folder, layers)
    independent = lm.PlainLoop(run.artifacts.pte).quality(model, lm.chats(), NEW_TOKENS)
    results = {"8da4w": run.summary, "The same .pte, without etprof": independent}
    for recipe in run.findings.query("code == 'hurt-answers'")["recipe"]:
        cured = etprof.profile_generation(model, lm.chats(), recipe=recipe, errors=False)
        results[f"Its finding's recipe, {recipe.label}"] = cured.summary
    rows = [
        [name, f"{of['kl']:.4f}", f"{of['top1_agreement']:.1%}", f"{of['perplexity']:.3f}"]
        for name, of in results.items()
    ]
    table(["SmolLM2", "KL", "Top-1 agreement", "Perplexity"], rows)


def stock(folder, _layers):
    """Each round times the three programs in turns, with etprof and with a plain loop."""
    model, prompt = lm.pretrained(lm.SMOLLM2, 4), lm.chats()[0]
    built = etprof.profile_generation(model, prompt, out=folder, errors=False)
    files = {
        "etprof's default": (built.artifacts.pte, built.artifacts.etrecord),
        "`export_llama`": lm.executorch_route(model, folder, quantized=True),
        "transformers' exporter": lm.transformers_route(model, folder, quantized=True),
    }
    rounds = {name: [] for name in files}
    for _ in range(ROUNDS):
        for name, (pte, record) in files.items():
            loop = lm.PlainLoop(pte, "transformers" in name)
            rounds[name].append(beside_plain_loop(loop, pte, record, prompt))
    rows = []
    for name, results in rounds.items():
        speed, over_calls, over_loop, attributed = map(statistics.median, zip(*results))
        size = Path(files[name][0]).stat().st_size / MIB
        gaps = f"{over_calls:+.1%}", f"{over_loop:+.1%}"
        rows.append([name, f"{size:.1f} MiB", f"{speed:.0f}", *gaps, f"{attributed:.1f}%"])
    against = "Against a plain loop's calls", "Against that whole loop"
    table(["4 layers, 8da4w", ".pte", "Tokens a second", *against, "Attributed"], rows)


def beside_plain_loop(loop, pte, record, prompt):
    """The loop takes its turns among etprof's timers, so that the machine's drift falls on both."""
    take_turns, speeds = interleaving.take_turns, []

    def time_loop(count):
        _warm_up, *timed = (loop.tokens_per_s(prompt, NEW_TOKENS) for _ in range(count + 1))
        speeds.extend(timed)

    def with_loop(timers, *arguments):
        return take_turns(timers | {"plain": time_loop}, *arguments)

    with mock.patch.object(interleaving, "take_turns", with_loop):
        run = etprof.profile_generation(pte, prompt, etrecord=record, runs=30)
    speed = run.summary["decode_tokens_per_s"]
    in_calls, in_loop = map(statistics.median, zip(*speeds))
    attributed = min(phase.summary["attributed_pct"] for phase in run.phases.values())
    return speed, speed / in_calls - 1, speed / in_loop - 1, attributed


PARTS = {"answers": answers, "stock": stock}


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("parts", nargs="*", metavar="PART", help="the default is all")
    parser.add_argument("--keep", type=Path, help="a folder for the programs")
    parser.add_argument("--layers", type=int, help="cut SmolLM2 for `answers`")
    arguments = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for part in [PARTS[name] for name in arguments.parts or PARTS]:
            part(folder, arguments.layers)


if __name__ == "__main__":
    main()
