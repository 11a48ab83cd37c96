"""A language model has one verdict, and its advice runs."""

import re
from dataclasses import replace

import pytest
import torch
from executorch.exir.backend.partitioner import Partitioner
from language_models import PROMPTS, tiny, with_kl

import etprof

ONLY_FOR_A_PROFILE = r"etprof\.(profile|tune|optimize|compare)\b|[ (]profile\.|args\b|calibration="


def profiled(model, recipe, **arguments):
    return etprof.profile_generation(model, PROMPTS, None, recipe, 4, runs=1, **arguments)


@pytest.mark.parametrize(("kl", "grades"), [(0.01, set()), (0.3, {"hurt"}), (2.0, {"ruined"})])
def test_the_overview_and_each_phase_give_the_same_verdict(llama_run, kl, grades):
    assert llama_run.decode.summary["sqnr_db"] < 15  # by SQNR, a plain profile would be ruined
    run = with_kl(llama_run, kl)
    for result in (run, run.prefill, run.decode):
        for view in (" ".join(str(result).split()), result._repr_html_()):
            assert set(re.findall(r"(?:is|are|a) (ruined|hurt|poor)", view)) == grades
        assert "low-accuracy" not in set(result.findings["code"])


@pytest.mark.slow
def test_the_advice_for_a_wrong_kernel_runs(llama_run, tmp_path):
    layer, decode = "model.layers.0.input_layernorm:pow#0", llama_run.decode
    errors = tuple(
        replace(each, backend_sqnr_db=3.0, local_sqnr_db=3.0) if each.call == layer else each
        for each in decode.measurement.errors
    )
    wrong = etprof.Profile(replace(decode.measurement, errors=errors), decode.artifacts)
    run = etprof.Generation(llama_run.prefill, wrong, llama_run.transcript)
    fix = run.findings.set_index("code").loc["backend-mismatch", "fix"]
    call = re.search(r"\S+\.reproducer\(.*?\)", fix)[0]
    # The call lowers and runs that layer alone, and so finds that the fault was made up.
    with pytest.raises(
        etprof.EtprofError, match=r"reads inf dB here, and shows no fault"
    ) as failure:
        eval(call, {"run": run, "folder": tmp_path})
    assert "args=" not in failure.value.advice  # `profile_generation` has no such argument


@pytest.mark.slow
def test_the_advice_for_a_program_with_no_delegate_runs(llama):
    run = profiled(llama, etprof.Recipe("fp32", backend="portable"), errors=False)
    fix = run.findings.set_index("code").loc["fallback", "fix"]
    call = re.search(r"etprof\.\w+\(model.*?\)\)", fix)[0]
    cured = eval(call, {"etprof": etprof, "model": llama, "prompts": PROMPTS})
    assert run.decode.summary["delegated_pct"] == 0 < cured.decode.summary["delegated_pct"]


@pytest.mark.slow
def test_static_int8_gets_no_advice_that_only_a_profile_takes():
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight.data[3] = 300
    run = profiled(model, "int8")
    assert "outlier-range" in set(run.findings["code"])
    for result in (run, run.prefill, run.decode):
        assert not re.search(ONLY_FOR_A_PROFILE, " ".join([*result.findings["fix"], *result.notes]))


@torch.library.custom_op("etprof_generation_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("activation", "op", "stage"),
    [(halve, "halve", "Lowering"), (torch.lgamma, "lgamma", "Loading the program")],
)
def test_a_failed_build_names_its_layer(activation, op, stage):
    """ExecuTorch has a kernel for neither operator, and finds that out at different stages."""
    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn.forward = lambda x: activation(x)
    with pytest.raises(etprof.EtprofError) as failure:
        profiled(model, "fp32")
    assert failure.value.stage == stage
    assert failure.value.layer == f"model.layers.0.mlp.act_fn:{op}#0"
    assert failure.value.layer in str(failure.value) and "backend=" not in failure.value.advice


class Broken(Partitioner):
    def partition(self, exported_program):
        raise RuntimeError("it fails on every graph")


@pytest.mark.slow
def test_the_advice_for_a_failure_at_no_layer_runs(llama):
    with pytest.raises(etprof.EtprofError, match="it fails on every graph") as failure:
        profiled(llama, etprof.Recipe("fp32", backend=[Broken()]))
    code = re.match(r"recipe=(etprof\.Recipe\(.*?\))", failure.value.advice)[1]
    assert profiled(llama, eval(code), errors=False).summary["kl"] < 1e-6


@pytest.mark.slow
def test_a_4_bit_embedding_is_in_the_title_and_its_fix_widens_it(llama):
    recipe = etprof.Recipe("8da4w", options={"embedding_bits": 4}, rewrites=["plain-attention"])
    run = profiled(llama, recipe, errors=False)
    assert str(run).splitlines()[0] == "LlamaForCausalLM · 8da4w, embedding_bits=4 · xnnpack"
    advised = run.findings.set_index("code").loc["hurt-answers", "recipe"]
    assert advised.options["embedding_bits"] == 8
