"""Charts for a language model: decode time by position, KL divergence by token, and memory."""

import math

from etprof.analysis.generation.tables import GenerationTables
from etprof.views.charts import footprint
from etprof.views.charts.shapes import Axis, Bars, Chart, Dot, Line, axis, legend_for
from etprof.views.generation import verdict
from etprof.views.wording import known, number, show

_AGREEMENT = {"drift": "The same top token", "local": "Another top token"}
_LOWEST_POWER = -12  # float32 rounding alone gives a KL divergence of about 1e-12
_MIB = 1 << 20


def steps(run: GenerationTables) -> Chart:
    sides = {"delegate": ("et_ms", "ExecuTorch")}
    if run.steps["torch_ms"].notna().any():
        sides["torch"] = "torch_ms", "PyTorch eager, in float, on the host"
    positions = run.steps["position"].tolist()
    lines, dots = [], []
    for colour, (column, _) in sides.items():
        points = list(zip(positions, run.steps[column]))
        lines.append(Line(colour, points))
        dots += [Dot(colour, x, y, f"position {x}: {show('ms', y)}", scale=0.7) for x, y in points]
    return Chart(
        "Decode step by position",
        caption=f"Each point is a median over runs. {verdict.growth(run)}".strip(),
        legend={colour: name for colour, (_, name) in sides.items()},
        x=axis(
            "Position of the token that is read",
            positions[0] - 0.5,
            positions[-1] + 0.5,
            whole=True,
        ),
        y=axis("Time (ms)", 0, 1.1 * max(dot.y for dot in dots)),
        lines=lines,
        dots=dots,
        inches=2.2,
    )


def divergence(run: GenerationTables) -> Chart:
    title, tokens = "KL divergence by token", run.tokens
    if not known(run.summary["kl"]):
        return Chart(title, "The answers were not compared. That needs the float model.")
    powers = [math.log10(max(kl, 10**_LOWEST_POWER)) for kl in tokens["kl"]]
    finite = [power for power in powers if power < math.inf] or [0]
    low, high = math.floor(min(finite)), math.floor(max(finite)) + 1
    every = math.ceil((high - low) / 6)
    ticks = [(power, f"{10.0**power:g}") for power in range(high, low - 1, -every)]
    if math.inf in powers:
        high += every
        ticks.append((high, "∞"))
    dots, sections = [], []
    for place, (token, power) in enumerate(zip(tokens.itertuples(), powers), 1):
        tip = f"float: {token.float_token!r}\nExecuTorch: {token.et_token!r}\nKL {number(token.kl)}"
        dots.append(Dot("drift" if token.agrees else "local", place, min(power, high), tip))
    for prompt, rows in tokens.groupby("prompt").groups.items():
        sections.append((rows[0] + 0.5, rows[-1] + 1.5, f"prompt {prompt}"))
    margin, mean = 0.1 * (high - low), number(run.summary["kl"])
    return Chart(
        title,
        caption=f"Both sides are fed the float model's tokens. The mean is {mean}.",
        legend=legend_for(dots, _AGREEMENT),
        x=axis("Generated tokens, grouped by prompt", 0.5, len(tokens) + 0.5, whole=True),
        y=Axis("KL divergence (nats, log scale)", low - margin / 2, high + margin, ticks),
        dots=dots,
        sections=sections,
        inches=2.4,
    )


def memory(run: GenerationTables) -> Bars:
    summary = run.summary
    rest = summary["arena_bytes"] - summary["kv_cache_bytes"] - summary["logits_bytes"]
    sizes = {
        "Added to the process": ("peak", summary["peak_rss_bytes"]),
        "Weights in the .pte": ("memory", summary["weight_bytes"]),
        "KV cache": ("memory", summary["kv_cache_bytes"]),
        "Logits": ("memory", summary["logits_bytes"]),
        "Rest of the arena": ("memory", rest),
    }
    drawn = footprint.size_bars({name: bar for name, bar in sizes.items() if bar[1] > 0}, _MIB)
    caption = (
        "The first bar is the measured peak of the timed prompt and its answer; the other sizes "
        "come from the .pte. The peak includes the backend's packed copy of the weights."
    )
    if summary["peak_rss_bytes"] > 0:
        caption += f" {footprint.describe_peak(run.decode)}"
    return Bars("Memory", caption=caption, label="Memory (MiB)", rows=drawn)
