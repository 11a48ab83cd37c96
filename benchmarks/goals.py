"""What `optimize` reaches for three goals on pretrained models, for docs/cures.md.

Usage: goals.py [distilbert] [mobilenet] [minilm] [--no-profile]. Each result is judged on the stock
runtime, on a third set of data that etprof was never given. `--no-profile` skips the `profile` call
that the search's time is compared with.
"""

import sys
import time
from statistics import median

import numpy as np
import stock
import timm
import torch
import transformers as hf
from goal_data import crops, reviews
from torch import nn

import etprof

MIB = 1 << 20
MOST_PROFILES = 6  # how many times as long as one profile a search may take


class Classifier(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = hf.AutoModelForSequenceClassification.from_pretrained(name)

    def forward(self, input_ids):
        return {"logits": self.model(input_ids).logits}


class Encoder(nn.Module):
    """Returns each token's vector, as the ONNX file does."""

    def __init__(self, name):
        super().__init__()
        self.model = hf.AutoModel.from_pretrained(name, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids).last_hidden_state


def search(model, batches, goal, **arguments):
    """Optimize with the first two sets of `batches`. Return the result and words on its time."""
    calibration, samples, _ = batches
    arguments |= {"args": calibration[0], "calibration": calibration, "samples": samples}
    start = time.perf_counter()
    best = etprof.optimize(model, **arguments, **goal)
    search_s = time.perf_counter() - start
    print(best, best.candidates, sep="\n", file=sys.stderr)
    if "--no-profile" in sys.argv:
        return best, f"{search_s:.0f} s"
    start = time.perf_counter()
    etprof.profile(model, **arguments)
    ratio = search_s / (time.perf_counter() - start)
    return best, f"{ratio:.1f} ({search_s:.0f} s): {verdict(ratio <= MOST_PROFILES)}"


def split(batches, calibration, samples):
    return batches[:calibration], batches[calibration:][:samples], batches[calibration + samples :]


def on_stock_runtime(profile):
    module = stock.runtime_module(profile.artifacts.pte.read_bytes())
    import executorch.kernels.quantized  # noqa: F401  (after the runtime, or XNNPACK is slower)

    return lambda batch: module.forward(list(batch))[0].numpy()


def agreement(run, float_scores, batches):
    hits = [run(batch).argmax() == float_scores(batch).argmax().item() for batch in batches]
    return sum(hits) / len(hits)


def interleaved_ms(runners, batch, rounds=60):
    times = [[] for _ in runners]
    for _ in range(rounds):
        for run, own in zip(runners, times):
            start = time.perf_counter()
            run(batch)
            own.append(1000 * (time.perf_counter() - start))
    return [median(own[rounds // 6 :]) for own in times]


def verdict(is_reached):
    return "reached" if is_reached else "MISSED"


def distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = Classifier(name).eval(), hf.AutoTokenizer.from_pretrained(name)
    encoded = [
        (tokenizer(text, truncation=True, max_length=128, return_tensors="pt").input_ids,)
        for text in reviews(64 + 100 + 300)
    ]
    batches = split(encoded, 64, 100)
    shapes = ({1: torch.export.Dim("length", min=2, max=128)},)
    goal = {"minimize": "size", "at_least": {"top1_agreement": 0.99}}
    best, took = search(model, batches, goal, dynamic_shapes=shapes)
    extremes = [(tokenizer("", return_tensors="pt").input_ids,)]
    extremes.append((torch.cat([ids for (ids,) in batches[2]], 1)[:, :128].contiguous(),))
    judged = batches[2] + extremes
    share = agreement(on_stock_runtime(best), lambda batch: model(*batch)["logits"], judged)
    size = best.artifacts.pte.stat().st_size / MIB
    reached = f"{size:.1f} MiB; {share:.1%} of {len(judged)} agree"
    return ["Smallest, 99% agreeing", reached, verdict(size <= 64 and share >= 0.99), took], best


def mobilenet():
    model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    batches = split([(image,) for image in crops(48 + 64 + 200)], 48, 64)
    best, took = search(model, batches, {"minimize": "size", "at_least": {"top1_agreement": 0.9}})
    run, in_float = on_stock_runtime(best), on_stock_runtime(best.candidates["fp32"])
    share = agreement(run, lambda batch: model(*batch), batches[2])
    own_ms, float_ms = interleaved_ms([run, in_float], batches[2][0])
    size = best.artifacts.pte.stat().st_size / MIB
    reached = (
        f"{size:.2f} MiB; {share:.1%} of {len(batches[2])} agree; "
        f"{own_ms:.2f} ms against fp32's {float_ms:.2f}"
    )
    is_reached = size <= 4 and share >= 0.9 and own_ms < float_ms
    return ["Smallest, 90% agreeing", reached, verdict(is_reached), took], best


def sentence_cosine(reference, actual):
    """The cosine between the two sentence vectors, each the mean of its tokens."""
    one, other = reference.mean(1).ravel(), actual.mean(1).ravel()
    return one @ other / (np.linalg.norm(one) * np.linalg.norm(other))


def on_onnx_runtime():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    names = ["input_ids", "attention_mask", "token_type_ids"]
    return lambda batch: session.run(None, {n: each.numpy() for n, each in zip(names, batch)})[0]


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = Encoder(name).eval(), hf.AutoTokenizer.from_pretrained(name)
    texts, encoded = reviews(48 * 16), []
    for start in range(0, len(texts), 16):  # long enough to fill all 128 tokens
        text = " ".join(texts[start : start + 16])
        tokens = tokenizer(text, truncation=True, max_length=128, return_tensors="pt")
        encoded.append((tokens.input_ids, tokens.attention_mask, tokens.token_type_ids))
    batches = split(encoded, 8, 8)
    goal = {"at_least": {"sentence_cosine": 0.99}}
    best, took = search(model, batches, goal, metrics=[sentence_cosine])
    runners = [on_stock_runtime(best), on_onnx_runtime()]
    expected = [model(*batch).numpy() for batch in batches[2]]
    own, theirs = (
        np.mean(list(map(sentence_cosine, expected, map(run, batches[2])))) for run in runners
    )
    own_ms, onnx_ms = interleaved_ms(runners, batches[2][0])
    reached = (
        f"{own_ms:.1f} ms at a cosine of {own:.4f}; ONNX Runtime {onnx_ms:.1f} ms at {theirs:.4f}; "
        f"{onnx_ms / own_ms:.2f}×"
    )
    return ["Fastest, cosine 0.99", reached, verdict(own >= 0.99 and own_ms < onnx_ms), took], best


ROWS = {"distilbert": distilbert, "mobilenet": mobilenet, "minilm": minilm}


def main(wanted):
    if unknown := set(wanted) - set(ROWS):
        sys.exit(f"There is no row {', '.join(unknown)}. The rows are {', '.join(ROWS)}.")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    etprof.profile(nn.Linear(2, 2), torch.ones(2))  # so that no row pays for the imports
    print("| Model | Goal | Result | Target | Search time, in profiles | Recipe |")
    print("|---|---|---|---|--:|---|")
    for name in wanted or ROWS:
        cells, best = ROWS[name]()
        print(f"| {' | '.join([name, *cells, f'`{best.recipe.code}`'])} |", flush=True)


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--no-profile"])
