"""Findings about weights that a quantizing recipe left in float."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from etprof.analysis import operators
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import fallback
from etprof.analysis.findings.finding import Cure, Finding, places_of, suggest_recipe
from etprof.analysis.words import count
from etprof.records.places import shorten
from etprof.records.recipe import FOLD_CONSTANTS, UNSHARE

_HEAVY_PCT = 10  # of the MACs
_BULKY_PCT, _BULKY_BYTES = 30, 100_000  # of the file
_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
_RECURRENT = ("lstm", "gru", "rnn_")
# Trying one of these recipes would take a second build, and so double the profile's time.
_NOT_TRIED = " It was not tried on this model, so check its accuracy."


def _unintended_float(evidence: Evidence) -> pd.DataFrame:
    """Return the layers with float weights that the recipe does not keep in float on purpose."""
    recipe, layers = evidence.measurement.recipe, evidence.layers
    if not recipe.format.is_quantized:
        return layers.iloc[:0]
    kernels = evidence.kernels
    lookups = kernels.loc[kernels["name"].str.contains(r"embedding(?:\.out)?$"), "layer"]
    is_float = ~layers["precision"].isin(["", "quantized"]) | layers["layer"].isin(lookups)
    is_kept = pd.Series(map(recipe.keeps, layers["module"], layers["layer"]), dtype=bool)
    return layers[is_float & ~is_kept]


def _share_of_macs(evidence: Evidence, rows: pd.DataFrame) -> float:
    whole = evidence.layers.loc[evidence.layers["precision"] != "", "macs"].sum()
    return 100 * rows["macs"].sum() / whole if whole else 0.0


def left_in_float(evidence: Evidence) -> Iterator[Finding]:
    for op, rows in _unintended_float(evidence).groupby("op"):
        share = _share_of_macs(evidence, rows)
        if share < _HEAVY_PCT:
            continue
        layers = count(len(rows), f"{op} layer")
        message = f"{layers}, with {share:.0f}% of the MACs, stayed in float."
        heaviest = rows.sort_values("macs")["layer"].tolist()[::-1]
        fix, recipe = _how_to_quantize(evidence, op, heaviest)
        finding = Finding("left-in-float", "warning", message, fix, share, heaviest[0], recipe)
        yield finding.naming(rows["layer"])


def float_weights(evidence: Evidence) -> Iterator[Finding]:
    """Report float weights that bloat the file, unless `left_in_float` reports the same layers."""
    if not evidence.program or evidence.program.needs_ptd:
        return
    for op, rows in _unintended_float(evidence).groupby("op"):
        size = rows["weight_bytes"].sum()
        share = 100 * size / evidence.program.bytes
        # If the model's weights are larger than the file, the file stores them in another form.
        is_bulky = _BULKY_PCT <= share <= 100 and size >= _BULKY_BYTES
        if not is_bulky or _share_of_macs(evidence, rows) >= _HEAVY_PCT:
            continue
        message = (
            f"The weights of {count(len(rows), f'{op} layer')} stayed in float. At "
            f"{size / 2**20:,.1f} MiB they are {share:.0f}% of the .pte."
        )
        largest = rows.sort_values("weight_bytes")["layer"].tolist()[::-1]
        fix, recipe = _how_to_quantize(evidence, op, largest)
        finding = Finding("float-weights", "warning", message, fix, share, largest[0], recipe)
        yield finding.naming(rows["layer"])


def _how_to_quantize(evidence: Evidence, op: str, layers: Sequence[str]) -> Cure:
    """Return advice on how to quantize `layers`, the first of which matters most."""
    layer, number_format = layers[0], evidence.measurement.recipe.format
    if _multiplies_activations(evidence, op, layer):
        return _for_activations(evidence, layer)
    if reason := evidence.measurement.unquantizable.get(layer):
        return Cure(f"There is no recipe for this: {reason}.")
    if op in _CONVOLUTIONS and number_format.is_dynamic:
        return _static_convolutions(evidence, layers)
    is_computed = fallback.open_rewrite(evidence, layer) == FOLD_CONSTANTS
    is_grouped = op == "linear" and number_format.scale_per == "group"
    if is_grouped and not (is_computed and _fits_groups(evidence, layer)):
        advice = (
            f"{number_format.name} takes only a Linear whose weights are parameters, and whose "
            "input width is a multiple of the option group_size. Use {}, which takes others too."
        )
        rewrites = [FOLD_CONSTANTS] if is_computed else []
        return suggest_recipe(evidence, advice + _NOT_TRIED, base="int8-dynamic", rewrites=rewrites)
    if is_computed and op in ("linear", *_CONVOLUTIONS):
        advice = (
            "Its weights are computed on every run, and only stored ones are quantized. Use {}."
        )
        return suggest_recipe(evidence, advice + _NOT_TRIED, rewrites=[FOLD_CONSTANTS])
    if op == "embedding" and not evidence.recipe.options.get("embedding_bits"):
        advice = "Store them in int8, with {}."
        return suggest_recipe(evidence, advice + _NOT_TRIED, options={"embedding_bits": 8})
    if op.startswith(_RECURRENT):
        return Cure(
            "The quantizer does not look inside a recurrent layer. Write its step with nn.Linear "
            "layers for the gates, call that in a loop, and use dynamic int8. There is no recipe "
            "for this: the cause is in the model."
        )
    if op in ("conv3d", "conv_transpose3d"):
        return Cure("There is no recipe for this: the quantizer left this 3-D convolution out.")
    return Cure(
        "If the layer multiplies by a fixed weight, write it as an nn.Linear or an nn.Conv2d with "
        "a plain parameter. There is no recipe for this: the quantizer gave no reason."
    )


def _fits_groups(evidence: Evidence, layer: str) -> bool:
    call = evidence.calls[layer]
    input_width = call.macs / math.prod(call.shape or ())
    return input_width % evidence.recipe.group_size == 0


def _static_convolutions(evidence: Evidence, layers: Sequence[str]) -> Cure:
    """Suggest static int8, with the rewrites that these convolutions need for it."""
    needed = {fallback.open_rewrite(evidence, layer) for layer in layers}
    rewrites = [name for name in (FOLD_CONSTANTS, UNSHARE) if name in needed]
    cause = f"{evidence.measurement.recipe.format.name} is meant for Linears."
    if not _has_attention(evidence):
        advice = f"{cause} Use {{}}, which quantizes convolutions too.{_NOT_TRIED}"
        return suggest_recipe(evidence, advice, base="int8", rewrites=rewrites)
    # Fixed scales can ruin attention, above all with a mask.
    advice = f"{cause} Give fixed scales to the convolutions alone, with {{}}.{_NOT_TRIED}"
    formats = _in_static_int8(evidence, _with_fused(evidence, layers))
    return suggest_recipe(evidence, advice, formats=formats, rewrites=rewrites)


def _in_static_int8(evidence: Evidence, layers: Sequence[str]) -> dict[str, str]:
    """The entries of `Recipe.formats` for these layers, in few words."""
    static = dict.fromkeys(places_of(evidence, layers), "int8")
    if evidence.recipe.layer_formats:  # a pattern would lose to the names that the recipe has
        return static
    base = evidence.recipe.base_format.name
    return shorten(dict.fromkeys(places_of(evidence, evidence.calls), base) | static, base)


def _has_attention(evidence: Evidence) -> bool:
    """A softmax that nothing reads is a classifier's."""
    calls = evidence.calls.values()
    read = {source for call in calls for source in call.inputs}
    return any(
        call.op == "scaled_dot_product_attention" or (call.op == "softmax" and call.id in read)
        for call in calls
    )


def _with_fused(evidence: Evidence, layers: Sequence[str]) -> list[str]:
    """The quantizer takes a convolution only with the batch norm and activation that follow it."""
    found = list(layers)
    for call in evidence.calls.values():
        if call.op in operators.FUSABLE and call.inputs and call.inputs[0] in found:
            found.append(call.id)
    return found


def _multiplies_activations(evidence: Evidence, op: str, layer: str) -> bool:
    """Whether it is attention: as one call, or written out as products of two activations."""
    if op == "scaled_dot_product_attention":
        return True
    if op not in ("matmul", "bmm", "baddbmm", "einsum") or layer not in evidence.calls:
        return False
    call = evidence.calls[layer]
    activations = [each for each in call.inputs if not evidence.calls[each].constant]
    return len(activations) + call.reads_input > 1


def _for_activations(evidence: Evidence, layer: str) -> Cure:
    cause = "It multiplies activations with each other, so it has no weights to quantize."
    if fallback.open_rewrite(evidence, layer):
        fix, recipe = fallback.cure(evidence, layer)
        if recipe:
            return Cure(f"{cause} It can be made faster in float. {fix}", recipe)
    return Cure(f"{cause} There is no recipe for this: the quantizer leaves it in float.")
