"""Profiles real architectures in fp32 and int8, and writes the table of benchmarks/zoo.md.

Usage: zoo.py [NAME ...]. With names, only those rows are done again. The exit status is 1 if a
row that was done has times that contradict its MACs.
"""

import sys
import time
from pathlib import Path

import pandas as pd
import timm
import torch
import torchvision
import transformers as hf
from swaps import swaps
from torch import nn

import etprof
from etprof.workflows.setup.isolation import isolate

TABLE = Path(__file__).with_suffix(".md")
MARK = "<!-- `make zoo` writes what follows -->"
HEADER = (
    "| Model | Recipe | Layers | Attributed, % | Times fit MACs | Layers with an SQNR, % "
    "| Output SQNR, dB | Seconds | Remarks |\n"
    "|---|---|--:|--:|---|--:|--:|--:|---|"
)
TEXT = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
}
WORDS = {"vocab_size": 1000}


def image(size=96):
    return lambda: {"args": (torch.randn(1, 3, size, size),)}


def tokens(**constants):
    mask = torch.tensor([[1] * 20 + [0] * 4])
    return lambda: {
        "kwargs": {"input_ids": torch.randint(1000, (1, 24)), "attention_mask": mask, **constants}
    }


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = (
            nn.Embedding(1000, 64),
            nn.LSTM(64, 64, 2),
            nn.Linear(64, 1000),
        )

    def forward(self, words):
        return self.head(self.lstm(self.embed(words))[0])


def vision(name, size=96, **options):
    return lambda: torchvision.models.get_model(name, weights=None, **options), image(size)


def from_timm(name, size=96, **options):
    return lambda: timm.create_model(name, **options), image(size)


def from_transformers(config, inputs, auto=hf.AutoModel):
    return lambda: auto.from_config(config), inputs


WHISPER = hf.WhisperConfig(encoder_layers=2, decoder_layers=1, max_source_positions=100)
SEGFORMER = hf.SegformerConfig(depths=[1, 1, 1, 1])
YOLOS = hf.YolosConfig(**TEXT, image_size=[96, 96], num_detection_tokens=10)
MODELS = {
    "torchvision AlexNet": vision("alexnet"),
    "torchvision SqueezeNet 1.1": vision("squeezenet1_1"),
    "torchvision ResNet-18": vision("resnet18"),
    "torchvision MobileNetV2": vision("mobilenet_v2"),
    "torchvision MobileNetV3-small": vision("mobilenet_v3_small"),
    "torchvision ShuffleNetV2": vision("shufflenet_v2_x0_5"),
    "torchvision Faster R-CNN (detector)": (
        vision("fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None)[0],
        lambda: {"args": ([torch.rand(3, 96, 96)],)},
    ),
    "timm ResNet-10t": from_timm("resnet10t", zero_init_last=False),
    "timm ConvNeXt-atto": from_timm("convnext_atto", depths=(1, 1, 1, 1)),
    "timm LCNet": from_timm("lcnet_035"),
    "timm EfficientNet (test size)": from_timm("test_efficientnet"),
    "timm ViT-tiny": from_timm("vit_tiny_patch16_224", img_size=96, depth=2),
    "timm Swin-tiny": from_timm(
        "swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 1), num_heads=(3, 6)
    ),
    "timm MLP-Mixer": (lambda: timm.models.MlpMixer(0, 96, num_blocks=2, embed_dim=128), image()),
    "timm PoolFormer": (lambda: timm.models.MetaFormer(depths=(1, 1, 1, 1)), image()),
    "transformers BERT": from_transformers(hf.BertConfig(**TEXT, **WORDS), tokens()),
    "transformers DistilBERT": from_transformers(
        hf.DistilBertConfig(dim=96, n_layers=2, **WORDS), tokens()
    ),
    "transformers ALBERT": from_transformers(hf.AlbertConfig(**TEXT, **WORDS), tokens()),
    "transformers GPT-2": from_transformers(
        hf.GPT2Config(n_embd=96, n_layer=2, **WORDS),
        tokens(use_cache=False),
        hf.AutoModelForCausalLM,
    ),
    "transformers Llama": from_transformers(
        hf.LlamaConfig(**TEXT, **WORDS, num_key_value_heads=2),
        tokens(use_cache=False),
        hf.AutoModelForCausalLM,
    ),
    "transformers T5 encoder": from_transformers(
        hf.T5Config(d_model=128, d_ff=256, num_layers=2, **WORDS),
        tokens(),
        hf.AutoModelForTextEncoding,
    ),
    "transformers Whisper encoder": (
        lambda: hf.AutoModel.from_config(WHISPER).encoder,
        lambda: {"args": (torch.randn(1, 80, 200),)},
    ),
    "transformers wav2vec 2.0": from_transformers(
        hf.Wav2Vec2Config(**TEXT, conv_dim=(64,) * 7), lambda: {"args": (torch.randn(1, 4000),)}
    ),
    "transformers DINOv2": from_transformers(hf.Dinov2Config(**TEXT, image_size=98), image(98)),
    "transformers YOLOS (detector)": from_transformers(
        YOLOS, image(), hf.AutoModelForObjectDetection
    ),
    "transformers SegFormer (segmenter)": from_transformers(
        SEGFORMER, image(), hf.AutoModelForSemanticSegmentation
    ),
    "torch LSTM language model": (LanguageModel, lambda: {"args": (torch.randint(1000, (6, 1)),)}),
}

# These do not export whole, so they are profiled by their parts.
PIPELINES = {"torchvision Faster R-CNN (detector)"}


def settled(model, inputs):
    """With their first batch norm statistics, untrained models give almost zero: no SQNR."""
    model.eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = None
    if any(module.training for module in model.modules()):
        (first,) = inputs()["args"]
        with torch.no_grad():
            model(first if isinstance(first, list) else torch.randn(8, *first.shape[1:]))
    return model.eval()


def stock_runs(model, example, recipe):
    """Whether ExecuTorch's own API gets this model to run, asked only where etprof fails."""
    from stock import lowered, runtime_module

    try:
        with isolate(1):
            program = lowered(
                model, example.get("args", ()), example.get("kwargs"), recipe == "int8"
            )
            runtime_module(program.buffer).forward(
                torch.utils._pytree.tree_leaves(list(example.values()))
            )
    except Exception:
        return False
    return True


def row(name, recipe):
    """A line of the table, and the pairs of layers whose times look swapped."""
    torch.manual_seed(0)
    make, inputs = MODELS[name]
    model, example = settled(make(), inputs), inputs()
    calibration = [next(iter(inputs().values())) for _ in range(4)]
    start = time.perf_counter()
    try:
        if name in PIPELINES:
            result = etprof.profile_pipeline(model, calibration, recipe=recipe, runs=5)
        else:
            options = {"recipe": recipe, "calibration": calibration, "runs": 5}
            result = etprof.profile(model, **example, **options)
    except etprof.EtprofError as error:
        stock = "runs it" if stock_runs(model, example, recipe) else "fails too"
        cause = error.cause.splitlines()[0][:90].replace("|", "/")
        remark = f"{error.stage} failed (the stock flow {stock}): `{cause}`"
        return f"| {name} | {recipe} | | | | | | | {remark} |", []
    profiles = list(result.profiles.values()) if name in PIPELINES else [result]
    layers = pd.concat([each.layers for each in profiles], ignore_index=True)
    layers = layers[layers["kind"] == "layer"]
    kernels = pd.concat([each.kernels for each in profiles])
    mismatches = result.findings.loc[result.findings["code"] == "backend-mismatch", "layer"]
    remarks = [f"`backend-mismatch` at `{layer}`" for layer in mismatches[:2]]
    remarks += [note for note in result.notes if note.startswith("There ")]
    sqnr_db = result.summary["sqnr_db"]
    if name in PIPELINES:
        # Untrained, a detector keeps no box, so its result has no SQNR.
        sqnr_db = result.summary["worst_part_sqnr_db"]
        remarks.append(f"By `profile_pipeline`: the worst of {result.summary['parts']} parts")
    # A busy machine only adds time, so the quick runs are the ones to hold against MACs.
    quick_ms = kernels.groupby("layer")["p10_ms"].sum()
    swapped = swaps(layers.assign(et_ms=layers["layer"].map(quick_ms)))
    remarks += [f"`{heavy}` is far quicker than `{light}`" for heavy, light in swapped[:2]]
    cells = [
        len(layers),
        f"{min(each.summary['attributed_pct'] for each in profiles):.1f}",
        "no" if swapped else "yes",
        f"{100 * layers['sqnr_db'].notna().mean():.0f}",
    ]
    cells += [f"{sqnr_db:.0f}", f"{time.perf_counter() - start:.0f}", "; ".join(remarks)]
    return f"| {name} | {recipe} | {' | '.join(map(str, cells))} |", swapped


def main(wanted):
    text, _, table = TABLE.read_text().partition(MARK)
    rows = {tuple(line[2:].split(" | ")[:2]): line for line in table.splitlines()}
    keys = [(name, recipe) for name in MODELS for recipe in ("fp32", "int8")]
    status = 0
    for key in (key for key in keys if not wanted or any(word in key[0] for word in wanted)):
        rows[key], swapped = row(*key)
        if swapped:
            status = 1
        print(rows[key], flush=True)
        TABLE.write_text(
            "\n".join([text + MARK, "", HEADER, *(rows[each] for each in keys if each in rows), ""])
        )
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
