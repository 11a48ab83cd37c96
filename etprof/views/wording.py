"""The labels and number formats that all views share.

A key's suffix gives its unit, so a new key needs no entry here.
"""

import math
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from etprof.analysis.words import milliseconds
from etprof.analysis.words import number as number

MISSING = "–"
ROOT = "(top level)"

LABELS = {
    "et_ms": "ExecuTorch",
    "et_cycles": "Cycles",
    "et_pct": "Share",
    "torch_ms": "PyTorch",
    "et_margin_ms": "ExecuTorch's 95% margin",
    "torch_margin_ms": "PyTorch's 95% margin",
    "first_token_margin_ms": "First token's 95% margin",
    "answer_margin_ms": "Whole answer's 95% margin",
    "fallback_ms": "Portable kernels",
    "speedup": "Speed-up over eager",
    "traced_ms": "Sum of the layer table",
    "load_ms": "Load time",
    "p10_ms": "10th percentile",
    "p90_ms": "90th percentile",
    "sqnr_db": "SQNR",
    "sqnr_drop_db": "SQNR drop",
    "local_sqnr_db": "Local SQNR",
    "backend_sqnr_db": "Backend SQNR",
    "alone_sqnr_db": "Only it quantized",
    "float_sqnr_db": "Only it in float",
    "min_sqnr_db": "SQNR target",
    "pte_bytes": "Program size",
    "weight_bytes": "Weights",
    "arena_bytes": "Arena",
    "peak_rss_bytes": "Peak memory",
    "start_celsius": "°C before timing",
    "end_celsius": "°C after timing",
    "peak_bytes": "Planned peak",
    "scratch_bytes": "Delegate scratch",
    "bytes": "Size",
    "delegated_pct": "Kernel time in delegates",
    "attributed_pct": "Kernel time attributed",
    "float_macs_pct": "MACs in float",
    "keep_float": "Kept in float",
    "ram_bytes": "Total RAM",
    "mac_utilization_pct": "MAC utilisation",
    "bound": "Bound by",
    "system_config": "System configuration",
    "measured_cycles": "Cycles measured on the board",
    "gmacs_per_s": "Throughput",
    "max_abs_error": "Largest error",
    "max_error": "Largest signed error",
    "max_percentage_error": "Largest signed error, of its value",
    "top1_agreement": "Top-1 agreement",
    "top1_accuracy": "Top-1 accuracy",
    "op": "Operator",
    "near": "Next to",
    "answer_ms": "Whole answer",
    "torch_answer_ms": "Whole answer in PyTorch",
    "torch_encoder_ms": "Encoder in PyTorch",
    "encoder_pct": "Encoder's share of the answer",
    "prefill_pct": "Prefill's share of the answer",
    "decode_pct": "Decode's share of the answer",
    "first_token_ms": "First token",
    "prefill_tokens_per_s": "Prefill",
    "decode_tokens_per_s": "Decode",
    "torch_first_token_ms": "First token in PyTorch",
    "torch_prefill_tokens_per_s": "Prefill in PyTorch",
    "torch_decode_tokens_per_s": "Decode in PyTorch",
}
_CAPITALS = {
    "sqnr": "SQNR",
    "sram": "SRAM",
    "macs": "MACs",
    "cpu": "CPU",
    "npu": "NPU",
    "mse": "MSE",
    "rms": "RMS",
    "executorch": "ExecuTorch",
    "os": "OS",
    "kl": "KL",
    "kv": "KV",
    "etprof": "etprof",
    "tosa": "TOSA",
    "numpy": "NumPy",
}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FOLDERS = re.compile(
    r"(?<![\w.~/\\<)\]])(?:file://)?(?:/|[A-Za-z]:[\\/]|\\\\)(?:[^\s/\\'\"]+[/\\]+)+"
)


def _scaled(value: float, units: tuple[str, ...], step: int) -> str:
    power = 0
    while abs(value) >= step ** (power + 1) and power + 1 < len(units):
        power += 1
    amount = number(value / step**power) if power else f"{value:.0f}"
    return f"{amount} {units[power]}".strip()


def _decibels(value: float, infinite: str = "exact") -> str:
    return {math.inf: infinite, -math.inf: "−∞ dB"}.get(value, f"{value:z.1f} dB")


def _throughput(gmacs_per_s: float) -> str:
    if gmacs_per_s < 0.1:
        return f"{number(1e3 * gmacs_per_s)} MMAC/s"
    return f"{number(gmacs_per_s)} GMAC/s"


_UNITS: dict[str, Callable[[float], str]] = {
    "ms": milliseconds,
    "cycles": lambda value: f"{value:,.0f}",
    "bytes": lambda value: _scaled(value, ("B", "KiB", "MiB", "GiB"), 1024),
    "pct": lambda value: "<0.1%" if 0 < value < 0.05 else f"{value:.1f}%",
    "percentage_error": lambda value: f"{number(value)}%",
    "db": _decibels,
    "drop_db": lambda value: _decibels(value, "∞ dB"),
    "gain_db": lambda value: _decibels(value, "∞ dB"),
    "hz": lambda value: _scaled(value, ("Hz", "kHz", "MHz", "GHz"), 1000),
    "macs": lambda value: _scaled(value, ("", "k", "M", "G", "T"), 1000),
    "tokens_per_s": lambda value: f"{number(value)} tok/s",
    "gmacs_per_s": _throughput,
    "speedup": lambda value: f"{value:.2f}×",
    "error_rate": lambda value: f"{value:.1%}",
    "agreement": lambda value: f"{value:.1%}",
    "accuracy": lambda value: f"{value:.1%}",
    "cosine": lambda value: f"{value:.6f}",
}


def label(key: str) -> str:
    if key in LABELS:
        return LABELS[key]
    first, *rest = re.sub(r"_(ms|bytes|pct|db|hz)$", "", key).split("_")
    words = [_CAPITALS.get(word, word) for word in rest]
    return " ".join([_CAPITALS.get(first, first.capitalize()), *words])


def layer_label(layer: str) -> str:
    """Name a layer for a reader. The id of one in the model's own `forward` starts with a colon."""
    return ROOT + layer if layer.startswith(":") else layer


def known(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return not math.isnan(value)
    return bool(value) if isinstance(value, str | tuple | list) else value is not None


def show(key: str, value: Any) -> str:
    """Format `value` with the unit given by the suffix of `key`, such as "_ms" or "_bytes"."""
    if key == "shape" and isinstance(value, tuple):
        return "×".join(map(str, value)) or "scalar"
    if not known(value):
        return MISSING
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, tuple | list):
        return ", ".join(map(str, value))
    if key in ("layer", "near", "worst_layer"):
        return layer_label(str(value))
    if not isinstance(value, Real):
        return str(value)
    words, amount = key.split("_"), float(value)
    for length in (3, 2, 1):
        if unit := _UNITS.get("_".join(words[-length:])):
            return unit(amount)
    return f"{amount:,.0f}" if amount.is_integer() and abs(amount) < 1e12 else number(amount)


def duration(value: float, unit: str) -> str:
    text = show(unit, value)
    return f"{text} cycles" if unit == "cycles" and known(value) else text


def printable(text: str) -> str:
    """Escape the characters that could control a terminal or change the text's direction."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def pathless(text: str) -> str:
    """Replace each absolute path in the text with its file name."""
    return _FOLDERS.sub("", text) if "/" in text or "\\" in text else text


def shortened(name: str, width: int) -> str:
    """Shorten a name to `width`. Long words are cut first, because numbers tell layers apart."""
    whole = name = printable(name)
    for letters in range(24, 1, -1):
        if len(name) <= width:
            return name
        name = re.sub(rf"([A-Za-z_]{{{letters}}})[A-Za-z_]{{2,}}", r"\1…", whole)
    half = width // 2
    return f"{whole[:half]}…{whole[half + 1 - width :]}"
