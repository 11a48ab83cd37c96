"""The stage that measures each layer's error: in prefill, and in decode on the filled cache.

The probe, the float graph and the quantized graph each keep a cache of their own.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges

from etprof.errors import EtprofError, stage
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error import probe_runner
from etprof.measure.error.dynamic_scales import find_layers_scaled_by_token
from etprof.measure.error.layer_errors import LayerErrors, States
from etprof.measure.error.ranges import Ranges
from etprof.model.inputs import Batch
from etprof.records.generation import Tokens
from etprof.scenarios.generation.convention import Convention

_DECODE_STEPS = 2
# The probe's arena holds every layer's tensor, so it takes a long prompt in several steps.
_LONGEST_STEP = 64


def add_layer_errors(
    prefill: Built, decode: Built, convention: Convention, prompt: Tokens, fed: Tokens, plan: Plan
) -> tuple[Built, Built]:
    """Both phases with their errors, or with a note on why there are none."""
    try:
        with ExitStack() as stack, stage("Comparing the layers", ""):
            return _compare(prefill, decode, convention, prompt, fed[:_DECODE_STEPS], plan, stack)
    except EtprofError as error:
        note = probe_runner.failure_note(error)
        return prefill.with_notes(note), decode.with_notes(note)


def _compare(
    prefill: Built,
    decode: Built,
    convention: Convention,
    prompt: Tokens,
    fed: Tokens,
    plan: Plan,
    stack: ExitStack,
) -> tuple[Built, Built]:
    assert prefill.graphs
    graphs, subject = prefill.graphs, prefill.graphs.blueprint.subject
    phases = {
        "prefill": convention.steps(prompt, 0, _LONGEST_STEP),
        "decode": convention.steps(fed, len(prompt), 1),
    }
    with plan.connection.open(prefill.runnable, plan.threads) as session:
        shipped = iter([session.advance(step) for steps in phases.values() for step in steps])

    _limit_tokens(graphs.edge, max(min(len(prompt), _LONGEST_STEP), 2))
    with stage("Building the probe", ""):
        probe = probe_runner.build_probe(subject, prefill, graphs, stack)
    session = stack.enter_context(plan.connection.open(probe.runnable, plan.threads))
    states: States = {}
    results = []
    for (phase, steps), built in zip(phases.items(), (prefill, decode)):
        ranges, is_identical = Ranges(graphs.quantized, built.measurement.calls), True
        by_token = find_layers_scaled_by_token(built.measurement)
        errors = LayerErrors(subject, probe.taps, graphs.quantized, ranges, states, by_token)
        for step in steps:
            tapped = session.advance(step, spooled=True)
            is_identical &= probe_runner.check_agreement(next(shipped), tapped)
            inputs = tuple(map(torch.from_numpy, step[1]))
            errors.add(Batch(inputs, continues=bool(states)), tapped)
        built = probe_runner.add_layer_errors(built, errors, f".{phase}.tensors.npz")
        built = built.with_fields(quantization=ranges.result())
        results.append(built.with_facts(probe_identical=is_identical))
    note = (
        f"Per-layer errors are of the first prompt: of its prefill, and of the {len(fed)} decode "
        "steps after it."
    )
    return results[0].with_notes(note), results[1].with_notes(note)


def _limit_tokens(edge: ExportedProgram, most: int) -> None:
    """Make the lowering plan memory for steps of at most that many tokens."""
    name = edge.graph_signature.user_inputs[0]
    (tokens,) = edge.graph.find_nodes(op="placeholder", target=name)
    size: Any = tokens.meta["val"].shape[1].node
    bounds = size.shape_env.var_to_range[size.expr]
    size.shape_env.var_to_range[size.expr] = ValueRanges(bounds.lower, min(bounds.upper, most))
