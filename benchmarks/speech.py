"""Checks whisper-tiny and t5-small against `generate`, and int8 against a loop without etprof.

python benchmarks/speech.py [whisper] [t5] [int8]. It needs espeak-ng, and exits with 1 on a miss.
"""

import sys
import tempfile
from pathlib import Path

import transformers

import etprof
from etprof.scenarios.generation.encoder_decoder.audio import read_features

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from encoder_decoders import SENTENCES, generated, plain_loop, speak, word_errors

WHISPER, T5 = "openai/whisper-tiny", "google-t5/t5-small"
NEW_TOKENS, RUNS = 32, 3
LEAST_ATTRIBUTED_PCT = 98
misses = []


def require(holds, claim):
    print(f"{'ok  ' if holds else 'MISS'} {claim}", flush=True)
    if not holds:
        misses.append(claim)


def profiled(model, prompts, tokenizer, recipe, **more):
    return etprof.profile_generation(
        model, prompts, tokenizer, recipe, NEW_TOKENS, runs=RUNS, **more
    )


def report(run):
    summary = run.summary
    shares = ", ".join(f"{name} {summary[f'{name}_pct']:.0f}%" for name in run.phases)
    print(
        f"\n{run.title}, {run.recipe.label}: {summary['pte_bytes'] / 2**20:.0f} MiB, an answer in "
        f"{summary['answer_ms']:.0f} ms ({shares}; PyTorch {summary['torch_answer_ms']:.0f} ms), "
        f"KL {summary['kl']:.2g}, word error rate {summary['word_error_rate']:.1%}"
    )


def check_phases(run, model):
    names = {name for name, _ in model.named_modules()}
    for name, phase in run.phases.items():
        share = phase.summary["attributed_pct"]
        layers = phase.layers[phase.layers["kind"] == "layer"]
        require(share >= LEAST_ATTRIBUTED_PCT, f"{name} is {share:.1f}% attributed")
        require(set(layers["module"]) <= names, f"{name} has the model's module names")
        require(layers["sqnr_db"].notna().any(), f"{name} has per-layer errors")


def check_fp32(model, prompts, tokenizer):
    run = profiled(model, prompts, tokenizer, "fp32")
    report(run)
    expected = [generated(model, prompt, NEW_TOKENS)[1] for prompt in prompts]
    require(list(run.text["et_ids"]) == expected, "it writes the tokens of generate")
    check_phases(run, model)


def rate_without_etprof(run, model, prompts, tokenizer):
    """The word error rate of a plain loop over the run's .pte, which must write the same text."""
    errors = words = 0
    texts = []
    for prompt in prompts:
        start, tokens = generated(model, prompt, NEW_TOKENS)
        source, settings = prompt["input_features"], model.generation_config
        written = plain_loop(run.artifacts.pte, source, start, settings, NEW_TOKENS)
        expected, actual = tokenizer.batch_decode([tokens, written], skip_special_tokens=True)
        errors += word_errors(expected.split(), actual.split())
        words += len(expected.split())
        texts.append(actual)
    require(texts == list(run.text["et_text"]), "a plain loop writes the same transcripts")
    return errors / words


def check_int8(model, prompts, tokenizer):
    run = profiled(model, prompts, tokenizer, None)
    report(run)
    print(run.text[["float_text", "et_text"]].to_string())
    check_phases(run, model)
    rate = rate_without_etprof(run, model, prompts, tokenizer)
    require(rate == run.summary["word_error_rate"], f"its word error rate is {rate:.1%}")
    changed = run.findings[run.findings["code"] == "changed-text"]
    require(len(changed) == (rate > 0), "there is a finding if and only if a transcript changed")
    for finding in changed.itertuples():
        print(finding.message, finding.fix)
        cured = profiled(model, prompts, tokenizer, finding.recipe, errors=False)
        report(cured)
        lower = rate_without_etprof(cured, model, prompts, tokenizer)
        require(lower < rate, f"the finding's recipe lowers the rate to {lower:.1%}")


def whisper():
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    with tempfile.TemporaryDirectory() as folder:
        paths = speak(SENTENCES, Path(folder))
        prompts = [read_features(path, processor.feature_extractor) for path in paths]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER, dtype="float32")
    return model, prompts, processor.tokenizer


def t5():
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    prompts = [tokenizer(text, return_tensors="pt") for text in texts]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype="float32")
    return model, prompts, tokenizer


CHECKS = {
    "whisper": lambda: check_fp32(*whisper()),
    "t5": lambda: check_fp32(*t5()),
    "int8": lambda: check_int8(*whisper()),
}

if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for chosen in sys.argv[1:] or CHECKS:
        CHECKS[chosen]()
    sys.exit(bool(misses))
