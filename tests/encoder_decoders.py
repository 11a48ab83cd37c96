"""Tiny encoder-decoders, speech to give them, and a loop that uses nothing of etprof's."""

import subprocess
import wave

import torch
import transformers

VOCABULARY, NEW_TOKENS = 256, 10
END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMESTAMPS = 249, 250, 251, 252, 253, 255
SUPPRESSED = list(range(0, 120))
TEXTS = [[5, 17, 200, 41, 9, 120, 77], [8, 100, 3], [7]]
SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Please turn on the kitchen lights and set a timer for ten minutes.",
    "What will the weather be like in London tomorrow morning?",
    "Remind me to call my sister when I get home from work.",
]

_BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "init_std": 0.3,
}
# With dynamic sizes, a narrower encoder would spend a notable share of its time on computing them.
_WIDE = _BART | {"d_model": 128, "encoder_ffn_dim": 2048, "max_position_embeddings": 48}
_SETTINGS = {
    "whisper": _BART | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 64},
    "bart": _WIDE | {"forced_eos_token_id": END},
    "marian": _WIDE | {"forced_eos_token_id": END},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 4096, "num_layers": 1, "num_heads": 2},
    "moonshine": {
        "hidden_size": 200,
        "intermediate_size": 64,
        "encoder_num_hidden_layers": 1,
        "decoder_num_hidden_layers": 1,
        "encoder_num_attention_heads": 2,
        "decoder_num_attention_heads": 2,
        "pad_head_dim_to_multiple_of": 8,
        "initializer_range": 0.3,
    },
}


def tiny(kind, **settings):
    """A random model. Its weights are large enough that the next token depends on the source."""
    torch.manual_seed(0)
    tokens = {"decoder_start_token_id": START, "bos_token_id": START, "eos_token_id": END}
    shared = {"vocab_size": VOCABULARY, "pad_token_id": 1, **tokens}
    config = transformers.AutoConfig.for_model(
        kind, **shared | _SETTINGS.get(kind, _BART) | settings
    )
    is_speech = kind in ("whisper", "moonshine")
    loader = (
        transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    )
    model = loader.from_config(config).eval()
    if kind == "t5":
        # With its usual weights, a random T5 repeats the start token whatever it reads.
        model.shared.weight.data *= 0.1
    if kind == "whisper":
        model.generation_config = transformers.GenerationConfig(
            **tokens,
            pad_token_id=END,
            is_multilingual=True,
            lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
            task_to_id={"transcribe": TRANSCRIBE},
            task="transcribe",
            no_timestamps_token_id=NO_TIMESTAMPS,
            suppress_tokens=SUPPRESSED,
            begin_suppress_tokens=[END],
        )
    return model


def prompts_for(kind):
    generator = torch.Generator().manual_seed(1)
    if kind == "whisper":
        return [{"input_features": torch.randn(1, 8, 40, generator=generator)} for _ in range(3)]
    if kind == "moonshine":
        return [{"input_values": torch.randn(1, n, generator=generator)} for n in (4000, 6000)]
    return [{"input_ids": torch.tensor([text])} for text in TEXTS]


def generated(model, prompt, count=NEW_TOKENS):
    """What transformers' own `generate` writes: the decoder's start tokens, and the new ones."""
    result = model.generate(
        **prompt,
        max_new_tokens=count,
        do_sample=False,
        num_beams=1,
        return_dict_in_generate=True,
        output_scores=True,
    )
    tokens, new = result.sequences[0].tolist(), len(result.scores)
    return tuple(tokens[:-new]), tuple(tokens[-new:])


def plain_loop(pte, source, start, settings, count=NEW_TOKENS):
    """Greedy decoding of a program that etprof built. `settings` is a `GenerationConfig`."""
    import executorch.extension.llm.custom_ops.custom_ops
    from executorch.runtime import Runtime

    import executorch.kernels.quantized  # noqa: F401  # isort: skip

    program = Runtime.get().load_program(str(pte))
    encoder, decoder = program.load_method("encoder"), program.load_method("text_decoder")
    encoder.execute([source.contiguous()])
    languages = list(getattr(settings, "lang_to_id", {}).values())
    tokens = list(start)
    for position in range(len(start) + count - 1):
        (logits,) = decoder.execute([torch.tensor([[tokens[position]]]), torch.tensor([position])])
        scores = logits.flatten().clone()
        if position == 0 and languages and not getattr(settings, "language", None):
            tokens[1] = max(languages, key=lambda language: scores[language])
        if position < len(start) - 1:
            continue
        scores[settings.suppress_tokens or []] = -torch.inf
        if position == len(start) - 1:
            scores[settings.begin_suppress_tokens or []] = -torch.inf
        tokens.append(int(scores.argmax()))
        if tokens[-1] == settings.eos_token_id:
            break
    return tuple(tokens[len(start) :])


def word_errors(expected, actual):
    """The edit distance between two lists of words, by its recursive definition."""
    known = {}

    def distance(ours, theirs):
        if ours == len(expected) or theirs == len(actual):
            return len(expected) - ours + len(actual) - theirs
        if (ours, theirs) not in known:
            known[ours, theirs] = min(
                distance(ours + 1, theirs + 1) + (expected[ours] != actual[theirs]),
                distance(ours + 1, theirs) + 1,
                distance(ours, theirs + 1) + 1,
            )
        return known[ours, theirs]

    return distance(0, 0)


def speak(sentences, folder):
    """The paths of WAV files in which espeak-ng says each sentence."""
    paths = [folder / f"{number}.wav" for number in range(len(sentences))]
    for path, sentence in zip(paths, sentences):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, sentence], check=True)
    return paths


def write_wav(path, samples, rate):
    """`samples` is (frames, channels), from -1 to 1."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).round().astype("<i2").tobytes())
    return path
