"""A `Generation` is saved, shown, compared and checked."""

import csv
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from language_models import PROMPTS

import etprof
from etprof.cli import main


def test_it_opens_again_without_torch(llama_run, tmp_path):
    again = etprof.load(llama_run.save(tmp_path / "run.json"))
    assert str(again) == str(llama_run) and again.artifacts.pte == llama_run.artifacts.pte
    for table in ("tokens", "text", "steps", "kinds"):
        pd.testing.assert_frame_equal(getattr(again, table), getattr(llama_run, table))
    pd.testing.assert_frame_equal(again.prefill.layers, llama_run.prefill.layers)
    code = (
        "import sys, etprof; etprof.load('run.json').to_html('run.html');"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_prompt_stays_text_in_every_view(gpt2_run, tmp_path):
    page = gpt2_run.to_html(tmp_path / "run.html").read_text()
    for html in (page, gpt2_run._repr_html_()):
        assert "&lt;script&gt;alert(1)" in html and "<script>alert" not in html
        assert "/etc/ssh/config" in html and "\x1b" not in html
    assert "\x1b" not in str(gpt2_run)
    with gpt2_run.to_csv(tmp_path / "text.csv", "text").open(newline="") as stream:
        assert list(csv.DictReader(stream))[1]["prompt"].startswith("'=1+1")


def test_a_finding_says_which_phase_it_is_from(llama_run):
    """Three runs are too few to judge the noise by, which is a finding of a phase."""
    decode = llama_run.decode.measurement
    timings = {side: times[:3] for side, times in decode.timings.items()}
    brief = etprof.Profile(replace(decode, timings=timings))
    run = etprof.Generation(llama_run.prefill, brief, llama_run.transcript)
    assert "noisy-timing</b> in decode" in run._repr_html_()


def test_the_plots_show_the_tables(llama_run, gpt2_run):
    runtime, pytorch = llama_run.plot.steps().axes[0].lines
    assert list(runtime.get_ydata()) == llama_run.steps["et_ms"].tolist()
    assert list(pytorch.get_ydata()) == llama_run.steps["torch_ms"].tolist()
    heights = llama_run.plot.divergence().axes[0].collections[0].get_offsets()[:, 1]
    assert list(10**heights) == pytest.approx(llama_run.tokens["kl"].tolist())

    def names(figure):
        return [label.get_text() for label in figure.axes[0].get_yticklabels()]

    assert "KV cache" in names(llama_run.plot.memory())
    assert "transformer.h.*.mlp.c_fc:linear#0" in names(gpt2_run.plot.latency("prefill", top=None))
    assert "block by block" in gpt2_run.plot.error().get_suptitle()


def test_the_explorer_makes_a_phase_when_its_tab_is_opened(llama_run):
    _, tabs, pages = llama_run.explore().children
    assert len(pages.children) == 1
    next(tab for tab in tabs.children if tab.description == "Decode").click()
    assert "Graph" in [tab.description for tab in pages.children[1].children[1].children]


def changed(run, prefill=1.0, decode=1.0, kl=0.0):
    """With steady times, the runtime's multiplied by these factors, and with `kl` added."""

    def timed(phase, factor):
        timings = {"et": (factor,) * 20, "torch": (1.0,) * 20}
        steady = replace(phase.measurement, timings=timings, trace=None, fixed_workload=None)
        return etprof.Profile(steady)

    answers = [replace(a, kl=tuple(each + kl for each in a.kl)) for a in run.transcript.answers]
    transcript = replace(run.transcript, answers=tuple(answers))
    return etprof.Generation(timed(run.prefill, prefill), timed(run.decode, decode), transcript)


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"decode": 1.5}, ["decode_tokens_per_s"]),
        ({"prefill": 1.5, "decode": 0.5}, ["first_token_ms"]),
        ({"kl": 0.02}, ["kl"]),
        ({"kl": 0.005}, []),
    ],
)
def test_check_gates_on_both_speeds_and_on_kl(llama_run, change, failed):
    new, baseline = changed(llama_run, **change), changed(llama_run)
    result = etprof.check(new, baseline, max_slowdown=10, max_kl_rise=0.01, max_size_growth=0)
    assert result.table.index[~result.table["passed"]].tolist() == failed
    assert bool(result) == (not failed) and "KL divergence" in str(result)


def test_check_refuses_what_it_cannot_judge(llama_run, gpt2_run):
    for new, limit, words in (
        (gpt2_run, {"max_kl_rise": 1}, "different prompts or new_tokens"),
        (gpt2_run, {"max_slowdown": 1}, "prompt_tokens is 7 in the baseline and 70 now"),
        (llama_run.decode, {"max_slowdown": 1}, "a Generation on both sides"),
    ):
        with pytest.raises(etprof.EtprofError, match=words):
            etprof.check(new, llama_run, **limit)


def test_runs_compare_side_by_side(llama_run, tmp_path):
    runs = {"base": changed(llama_run), "slow": changed(llama_run, decode=2, kl=1)}
    comparison = etprof.load(etprof.Comparison(runs).save(tmp_path / "both.json"))
    assert comparison.table["decode_tokens_per_s"].tolist() == [1000, 500]
    assert comparison.table["kl"].diff()["slow"] == pytest.approx(1)
    assert isinstance(comparison["slow"], etprof.Generation)
    page = comparison.to_html(tmp_path / "both.html").read_text()
    for view in (str(comparison), comparison.to_markdown(), page):
        assert "500 tok/s" in view and "The answers are ruined" in view
    with pytest.raises(etprof.EtprofError, match="only some"):
        etprof.Comparison({"run": llama_run, "phase": llama_run.decode})


def test_the_shell_generates_reports_and_checks(llama, llama_run, tokenizer, tmp_path, capsys):
    folder, saved = str(tmp_path / "model"), str(tmp_path / "run.json")
    llama.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    prompts = [tokenizer.decode(prompt) for prompt in PROMPTS]
    flags = ["--reference", folder, "--new-tokens", "12", "--runs", "1", "-o", saved]
    assert main(["generate", str(llama_run.artifacts.pte), *prompts, *flags]) == 0
    assert "tokens per second" in " ".join(capsys.readouterr().out.split())
    assert etprof.load(saved).summary["kl"] == pytest.approx(llama_run.summary["kl"], rel=1e-4)
    assert main(["report", saved, "-o", str(tmp_path / "run.html")]) == 0
    better = str(changed(llama_run, kl=-0.02).save(tmp_path / "better.json"))
    assert main(["check", saved, "--baseline", saved, "--max-kl-rise", "0"]) == 0
    assert main(["check", saved, "--baseline", better, "--max-kl-rise", "0.01"]) == 1


def test_check_allows_for_the_machine_in_both_phases(llama_run):
    workload = llama_run.decode.measurement.fixed_workload
    assert workload.durations and workload == llama_run.prefill.measurement.fixed_workload
    assert str(etprof.check(llama_run, llama_run, max_slowdown=10)).count("for the machine") == 2
