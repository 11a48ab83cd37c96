"""What `optimize` reaches on real models, and what it costs.

Usage: optimize.py [NAME ...]. With names, only the rows whose name holds one are done.
"""

import sys
import time

import skimage
import timm
import torch
import transformers as hf
from torch import nn
from tune import MINILM, SENTENCES

import etprof

PHOTOS = ["astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field"]
HEADER = (
    "| Model | Target, dB | Before, ms | After, ms | Speed-up | PyTorch, ms | SQNR, dB "
    "| Profiles' worth of time | Changes kept |\n|---|--:|--:|--:|--:|--:|--:|--:|---|"
)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.classes = nn.Conv2d(3, 96, 8, 8), nn.Linear(96, 10)
        self.mix = nn.MultiheadAttention(96, 4, batch_first=True)

    def forward(self, image):
        x = self.patches(image).flatten(2).mT
        x = x + self.mix(x, x, x, need_weights=False)[0]
        return self.classes(x.mean(1))


class Resized(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Parameter(torch.randn(1, 384, 37, 37)), nn.Conv2d(384, 384, 1)

    def forward(self, x):
        return self.mix(x + nn.functional.interpolate(self.table, x.shape[2:], mode="bicubic"))


def photos():
    """scikit-image's sample photographs, normalized as for ImageNet."""
    mean, spread = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    found = []
    for name in PHOTOS:
        pixels = skimage.transform.resize(getattr(skimage.data, name)(), (224, 224))
        image = (torch.tensor(pixels).float() - mean) / spread
        found.append(image.permute(2, 0, 1)[None].contiguous())
    return found


def minilm():
    tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
    text = " ".join(SENTENCES)
    batch = tokenizer(text, padding="max_length", max_length=128, return_tensors="pt")
    return hf.AutoModel.from_pretrained(MINILM), {"kwargs": dict(batch)}


def on_photos(model):
    images = photos()
    return model, {"args": images[0], "calibration": images}


def dinov2():
    return on_photos(hf.AutoModel.from_pretrained("facebook/dinov2-small"))


def whisper():
    name = "openai/whisper-tiny"
    seconds = torch.arange(160_000) / 16_000
    chirp = torch.sin(2 * torch.pi * (200 + 40 * seconds) * seconds).numpy()
    extract = hf.AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    return hf.AutoModel.from_pretrained(name).encoder, {"args": features}


ROWS = [
    ("One attention block", 80, lambda: (Attention(), {"args": torch.randn(1, 3, 224, 224)})),
    ("A resized constant", 80, lambda: (Resized(), {"args": torch.randn(1, 384, 16, 16)})),
    ("all-MiniLM-L6-v2, 128 tokens", 80, minilm),
    ("dinov2-small", 80, dinov2),
    ("dinov2-small", 20, dinov2),
    ("whisper-tiny's encoder", 80, whisper),
    ("ResNet-18", 80, lambda: on_photos(timm.create_model("resnet18.a1_in1k", pretrained=True))),
]


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def row(name, target_db, make):
    torch.manual_seed(0)
    model, inputs = make()
    _, profile_s = timed(etprof.profile, model.eval(), **inputs)
    best, optimize_s = timed(etprof.optimize, model, **inputs, min_sqnr_db=target_db)
    print(best.trials.drop(columns="keep_float").to_string(), file=sys.stderr)
    before, summary = best.trials["et_ms"].iloc[0], best.summary
    cells = [
        name,
        target_db,
        f"{before:.1f}",
        f"{summary['et_ms']:.1f}",
        f"{before / summary['et_ms']:.2f}×",
        f"{summary['torch_ms']:.1f}",
        f"{best.weakest.sqnr_db:.1f}",
        f"{optimize_s / profile_s:.1f} ({optimize_s:.0f} s)",
        "; ".join(best.trials[1:].query("kept")["change"]) or "None",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main(wanted):
    etprof.profile(nn.Linear(2, 2), torch.ones(2))  # so that no row pays for the imports
    print(HEADER)
    for name, target_db, make in ROWS:
        if not wanted or any(word in f"{name} {target_db}" for word in wanted):
            print(row(name, target_db, make), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
