"""What every view of a comparison shows: the main table, and the layers that differ most."""

import math
from collections.abc import Iterable, Mapping

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.comparison.scaling import Scaling, SizeScaling
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.generation.phase import HURT_KL
from etprof.analysis.tables import Tables
from etprof.analysis.words import listed
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, THREADS
from etprof.views import verdict
from etprof.views.findings import Record, with_figures
from etprof.views.generation.verdict import answers
from etprof.views.grids import Column, Grid, sort_key
from etprof.views.sources import is_lower_bound
from etprof.views.wording import duration, known, layer_label, shortened, show

_MAIN = {
    "speedup": "Speed-up over eager",
    "speedup_vs_fp32": "over ExecuTorch fp32",
    "speedup_vs_first": "over the first",
    "speedup_vs_compiled": "over compiled",
    "sqnr_db": "SQNR",
    "part_sqnr_db": "of its worst part",
    "top1_agreement": "Top-1 agreement",
    "top1_accuracy": "Top-1 accuracy",
    "pte_bytes": "Size",
    "size_vs_fp32": "of fp32",
    "peak_rss_bytes": "Peak memory",
    "arena_bytes": "Arena",
    "sram_peak_bytes": "SRAM (estimate)",
    "meets_goal": "Meets the goal",
    "pareto": "On the Pareto front",
}
_GENERATION = {
    "answer_ms": "Whole answer",
    "encoder_ms": "Encoder",
    "first_token_ms": "First token",
    "prefill_tokens_per_s": "Prefill",
    "decode_tokens_per_s": "Decode",
    "word_error_rate": "Word error rate",
    "kl": "KL from float",
    "top1_agreement": "Top-1 agreement",
    "perplexity": "Perplexity",
    "pte_bytes": "Size",
    "peak_rss_bytes": "Peak memory",
}
_PYTORCH = {
    "torch_ms": "Float eager",
    "quantized_eager_ms": "Int8 eager",
    "quantized_eager_speedup": "over float eager",
    "compiled_ms": "Float compiled",
    "quantized_compiled_ms": "Int8 compiled",
    "quantized_compiled_speedup": "over float compiled",
    "torch_quantized_macs_pct": "MACs in int8",
}
_Cells = dict[str, list[tuple[str, str]]]  # column heading: cells in `Grid`'s format
_REMARKS = {ESTIMATE: " (estimate)", DEVICE: " (dump)"}


def time_of(tables: Tables) -> float:
    return float(tables.summary[f"et_{tables.unit}"])


def _remark(tables: Tables) -> str:
    """Return a suffix such as " (estimate)" that gives the times' source, or "" for the host."""
    if machine := clocks.device(tables.measurement):
        return " (emulated)" if machine.emulated else f" ({shortened(machine.address, 24)})"
    return _REMARKS.get(tables.origin, "")


def time_text(tables: Tables) -> str:
    text = duration(time_of(tables), tables.unit) + _remark(tables)
    return f"≥ {text}" if is_lower_bound(tables) and not math.isnan(time_of(tables)) else text


def ruined(comparison: ComparisonTables) -> dict[str, str]:
    """Return a warning for each variant with a ruined output. Views show it above the speed-ups."""
    if runs := comparison.generations:
        return {name: answers(run) for name, run in runs.items() if run.summary["kl"] >= HURT_KL}
    return {
        name: f"{verdict.RUINED} {verdict.closeness(tables)} See its findings."
        for name, tables in comparison.succeeded.items()
        if verdict.is_ruined(tables)
    }


def findings(comparison: ComparisonTables) -> list[Record]:
    """Return the errors and warnings of all variants, with the errors first."""
    found = []
    for name, tables in comparison.succeeded.items():
        own = comparison.generations.get(name, tables).findings
        records = with_figures(own[own["severity"] != "info"], tables)
        found += [record | {"variant": name} for record in records]
    if comparison.scaling_analysis:
        found = _without_repeats(found, comparison.scaling_analysis)
    return sorted(_with_noise_once(found), key=lambda record: record["severity"] != "error")


def _with_noise_once(found: list[Record]) -> list[Record]:
    """Noise comes from the machine, so one finding names all the variants that it disturbed."""
    noisy = [each for each in found if each["code"] == "noisy-timing"]
    if len(noisy) < 2:
        return found
    first, *others = noisy
    names = listed([each["variant"] for each in others])
    once = first | {"message": f"{first['message']} The times of {names} are noisy too."}
    return [*(each for each in found if each["code"] != "noisy-timing"), once]


def _without_repeats(found: list[Record], scaling: Scaling) -> list[Record]:
    """The variants of one program share most findings, so keep only the last of each."""
    if isinstance(scaling, SizeScaling):
        # A bound that is loose for a small input is needed for the largest.
        found = [
            each
            for each in found
            if each["code"] != "large-arena" or each["variant"] == scaling.last
        ]
    latest = {(each["code"], each["severity"], each["layer"]): each for each in found}
    return list(latest.values())


def main(comparison: ComparisonTables) -> Grid:
    """Build the main table, with one row for each variant. Redundant ratios are left out."""
    table, good, headings = comparison.table, comparison.succeeded, dict(_MAIN)
    if comparison.generations:
        names = [
            name + (_remark(good[name]) if name in good else " (failed)") for name in table.index
        ]
        shown = dict(_GENERATION)
        if table["encoder_ms"].isna().all():
            # One changed token changes the rest of a decoder's text, so word errors say little.
            del shown["answer_ms"], shown["word_error_rate"]
        return _grid(names, _columns(table, shown))
    if comparison.scaling_analysis:
        headings = _scaling_headings(comparison.scaling_analysis, comparison.baseline)
        table = table.assign(time_vs_first=1 / table["speedup_vs_first"])
    elif len(set(table["fp32_variant"]) - {""}) == 1:
        del headings["speedup_vs_first"]
    else:
        # With no single fp32 variant to compare against (as with two builds of a changed model),
        # compare against the first variant instead.
        del headings["speedup_vs_fp32"], headings["size_vs_fp32"]
        headings["speedup_vs_first"] = f"over {shortened(comparison.baseline, 24)}"
    times = [
        (time_text(good[name]), sort_key(time_of(good[name]))) if name in good else ("failed", "")
        for name in table.index
    ]
    return _grid(table.index, {"ExecuTorch": times} | _columns(table, headings))


def _scaling_headings(scaling: Scaling, baseline: str) -> dict[str, str]:
    if isinstance(scaling, SizeScaling):
        own = {
            "input_size": "Input size",
            "time_vs_first": f"Time against {shortened(baseline, 24)}",
        }
    else:
        own = {"speedup_vs_first": f"Speed-up over {shortened(baseline, 24)}"}
    shared = {key: _MAIN[key] for key in ("speedup", "sqnr_db", "part_sqnr_db", "peak_rss_bytes")}
    return own | {"torch_ms": "Eager PyTorch"} | shared


def pytorch(comparison: ComparisonTables) -> Grid:
    """Build the table of PyTorch's own float, int8 and compiled times, where they were measured."""
    table = comparison.table.reindex(columns=list(_PYTORCH))
    table = table.dropna(how="all", subset=["quantized_eager_ms", "compiled_ms"])
    return _grid(table.index, _columns(table, _PYTORCH))


def _grid(variants: Iterable[str], figures: _Cells) -> Grid:
    columns = [Column("Variant", numeric=False), *(Column(name, numeric=True) for name in figures)]
    return Grid(columns, list(zip([(name, "") for name in variants], *figures.values())))


def _columns(table: pd.DataFrame, headings: Mapping[str, str]) -> _Cells:
    """Format the columns in `headings` that have at least one value."""
    return {
        heading: [(_cell(key, value), sort_key(value)) for value in table[key]]
        for key, heading in headings.items()
        if key in table and table[key].notna().any()
    }


def _cell(key: str, value: float) -> str:
    if key == "size_vs_fp32":
        return show("pct", 100 * value)
    if key == "input_size":
        return f"{value:,.0f}" if known(value) else ""
    return show("speedup" if "speedup" in key or key == "time_vs_first" else key, value)


def sources(comparison: ComparisonTables) -> str:
    """Say which machines the times were measured on. The notes cover estimates and dumps."""
    sentences = [_host_source(comparison)]
    for each in comparison.succeeded.values():
        if machine := clocks.device(each.measurement):
            verb = "emulated" if machine.emulated else "measured"
            sentences.append(f"Times were {verb} on {clocks.describe_device(machine)}.")
    return " ".join(filter(None, dict.fromkeys(sentences)))


def _host_source(comparison: ComparisonTables) -> str:
    hosted = [each for each in comparison.succeeded.values() if each.origin == HOST]
    if not hosted:
        return ""
    machines = "; ".join(dict.fromkeys(map(_machine, hosted)))
    text = f"Unmarked times were measured on the host ({machines}), not on a device."
    eager = set(filter(known, (each.summary["torch_ms"] for each in hosted)))
    is_float = not any("reference_precision" in each.summary for each in hosted)
    if len(eager) == 1 and is_float and not comparison.generations:
        text += f" Eager PyTorch took {show('ms', eager.pop())} in float."
    return text


def _machine(tables: Tables) -> str:
    varied = tables.measurement.varied
    if varied and varied.argument == THREADS:  # the variants' names give the counts
        return str(tables.environment.get("cpu"))
    return f"{tables.environment.get('cpu')}, threads: {tables.environment.get('threads')}"


def differences(comparison: ComparisonTables, variant: str, top: int | None = None) -> Grid:
    """Compare a variant's layers with the baseline's, with the largest change first."""
    before, after = comparison.succeeded[comparison.baseline], comparison.succeeded[variant]
    old, new = layers_of(comparison, comparison.baseline), layers_of(comparison, variant)
    ran = ["layer", "overhead"]
    new = new[new["kind"].isin([*ran, "unmatched"]) | old["kind"].isin(ran)]
    change = new[f"delta_{after.unit}"]
    order = change.abs() if change.notna().any() else -new["local_sqnr_db"]
    layers = order.sort_values(ascending=False, kind="stable").index[:top]
    old, new = old.loc[layers], new.loc[layers]

    columns = [Column("Layer", numeric=False)]
    cells = [[(layer_label(layer), "") for layer in layers]]

    def add(heading: str, values: pd.Series, unit: str = "db", plus: str = "") -> None:
        if values.notna().any():
            texts = [(plus if value > 0 else "") + duration(value, unit) for value in values]
            columns.append(Column(heading, numeric=True))
            cells.append(list(zip(texts, map(sort_key, values))))

    first, second = shortened(comparison.baseline, 24), shortened(variant, 24)
    for name, tables, own in ((first, before, old), (second, after, new)):
        add(f"Time, {name}{_remark(tables)}", own[f"et_{tables.unit}"], tables.unit)
    add("Change", change[layers], after.unit, plus="+")
    add(f"SQNR, {first}", old["sqnr_db"])
    add(f"SQNR, {second}", new["sqnr_db"])
    add(f"Local SQNR, {second}", new["local_sqnr_db"])
    return Grid(columns, list(zip(*cells)))


def layers_of(comparison: ComparisonTables, variant: str) -> pd.DataFrame:
    return comparison.layers[comparison.layers["variant"] == variant].set_index("layer")


def others(comparison: ComparisonTables) -> list[str]:
    """Return the names of the successful variants, apart from the baseline."""
    return list(comparison.succeeded)[1:]
