"""A denoiser that is called 20 times, with a heavy part and a wide channel planted around it."""

import subprocess
import sys

import advised_code
import numpy as np
import pytest
import torch
from models import Lambda, spiked
from torch import nn

import etprof
from etprof import devices
from etprof.analysis.accuracy.quality import GOOD_DB, POOR_DB, ROUNDING_DB

STEPS = 20


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = spiked(2)[0]
        self.denoiser = Lambda(
            lambda m, x, step: m.down(m.up(x).relu()) * step,
            up=nn.Linear(48, 1024),
            down=nn.Linear(1024, 48),
        )

    def forward(self, x):
        for step in range(STEPS):
            x = x - 0.05 * self.denoiser(x, 1 - step / STEPS) + 0.01 * torch.randn_like(x)
            if x.abs().max() > 1e6:
                raise ValueError("it diverged")
        return self.decoder(x)


@pytest.fixture(scope="module")
def sampler():
    return Sampler().eval(), [torch.randn(40, 48) for _ in range(2)]


@pytest.fixture(scope="module")
def fp32(sampler):
    return etprof.profile_pipeline(*sampler, runs=5)


@pytest.fixture(scope="module")
def int8(sampler):
    return etprof.profile_pipeline(*sampler, ["denoiser", "decoder"], "int8", runs=5)


def test_the_largest_submodules_that_export_are_the_parts(fp32):
    assert fp32.parts["calls"].dropna().to_dict() == {"decoder": 1, "denoiser": STEPS}
    assert fp32.parts.loc["denoiser", "programs"] == 1  # the step became an input
    assert fp32.summary["sqnr_db"] > ROUNDING_DB
    assert "x.abs().max() > 1e6" in fp32.left_out["forward"]
    assert "denoiser.up:linear#0" in list(fp32["denoiser"].layers["layer"])


def test_the_times_of_the_parts_and_the_rest_add_up(fp32):
    parts, one_call = fp32.parts, fp32["denoiser"].summary
    assert parts.loc["denoiser", "et_ms"] == pytest.approx(STEPS * one_call["et_ms"])
    for side in ("et_ms", "torch_ms"):
        assert parts[side].sum() == pytest.approx(fp32.summary[side])
    assert parts.loc["(PyTorch)", "et_ms"] == fp32.summary["rest_ms"] > 0


def test_the_planted_heavy_part_is_found(fp32):
    # It does 80 times the decoder's work.
    assert fp32.parts.drop("(PyTorch)")["et_ms"].idxmax() == "denoiser"
    assert "The slowest parts are denoiser" in repr(fp32)


def test_the_planted_wide_channel_is_found_and_its_recipe_mends_the_result(sampler, int8):
    assert int8.summary["sqnr_db"] < POOR_DB and int8.parts["sqnr_db"].idxmin() == "decoder"
    by_code = int8.findings.drop_duplicates("code").set_index("code")
    assert by_code.loc["poor-result", "part"] == "decoder"
    wide = by_code.loc["outlier-range"]
    assert wide["part"] == "decoder" and wide["module"].startswith("decoder.2")
    for finding in (wide, by_code.loc["poor-result"]):
        (code,) = advised_code.snippets(finding["fix"])
        advised = eval(f"dict({code})", {"run": int8, "etprof": etprof})["recipe"]
        assert advised["decoder"] in ("fp32", eval(wide["recipe"]["decoder"].code))
        assert advised["denoiser"] == int8.recipes["denoiser"]
    mended = etprof.profile_pipeline(*sampler, list(int8), wide["recipe"], runs=1)
    assert mended.summary["sqnr_db"] > POOR_DB
    assert mended.parts.loc["denoiser", "recipe"] == "int8"


def test_the_results_error_equals_that_of_a_loop_over_the_same_programs(sampler):
    from executorch.runtime import Runtime

    model, inputs = sampler
    recipe = etprof.Recipe("int8", keep_float=["decoder.2"])
    torch.manual_seed(5)
    run = etprof.profile_pipeline(model, inputs[:1], ["denoiser"], recipe, runs=1)
    expected = model(inputs[0]).detach()

    method = Runtime.get().load_program(run["denoiser"].artifacts.pte).load_method("forward")
    on_runtime = Sampler()
    on_runtime.decoder = model.decoder
    on_runtime.denoiser.forward = lambda x, step: method.execute([x, torch.tensor([step])])[0]
    torch.manual_seed(5)
    noise = on_runtime(inputs[0]).detach() - expected
    sqnr_db = 20 * torch.log10(expected.norm() / noise.norm()).item()
    assert GOOD_DB < sqnr_db < ROUNDING_DB
    assert run.summary["sqnr_db"] == pytest.approx(sqnr_db, abs=0.01)


def test_a_saved_pipeline_opens_and_reports_without_torch(int8, tmp_path):
    loaded = etprof.load(int8.save(tmp_path / "run.json"))
    assert loaded.parts.equals(int8.parts) and repr(loaded) == repr(int8)
    assert loaded["decoder"].layers.equals(int8["decoder"].layers)
    code = (
        "import sys, etprof; etprof.load('run.json').to_html('run.html'); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    page = (tmp_path / "run.html").read_text()
    assert "decoder.2.widen" in page and "(PyTorch)" in page and "outlier-range" in page


def test_every_view_shows_the_parts(int8, tmp_path):
    assert "denoiser" in int8._repr_html_()
    _, tabs, pages = int8.explore().children
    next(each for each in tabs.children if each.description == "denoiser").click()
    assert len(pages.children) == 2
    labels = [each.get_text() for each in int8.plot.latency().axes[0].get_yticklabels()]
    assert set(labels) == {"denoiser", "decoder", "(PyTorch)"}
    assert "\ndenoiser,20.0," in int8.to_csv(tmp_path / "parts.csv").read_text()


def test_pipelines_compare_by_part(fp32, int8, tmp_path):
    comparison = etprof.Comparison({"fp32": fp32, "int8": int8})
    comparison = etprof.load(comparison.save(tmp_path / "both.json"))
    assert comparison.table["et_ms"].tolist() == [fp32.summary["et_ms"], int8.summary["et_ms"]]
    assert comparison.table.loc["int8", "size_vs_fp32"] < 0.5
    layers = comparison.layers.query("variant == 'int8'").set_index("layer")
    assert layers.loc["decoder", "local_sqnr_db"] == int8.parts.loc["decoder", "sqnr_db"]
    assert "outlier-range" in comparison.to_html(tmp_path / "both.html").read_text()
    assert isinstance(comparison["int8"], etprof.Pipeline)
    with pytest.raises(etprof.EtprofError, match="only some"):
        etprof.Comparison({"whole": fp32, "part": fp32["decoder"]})


def test_the_gate_names_the_layer_that_lost_accuracy_and_the_part_that_grew(fp32, int8):
    assert etprof.check(int8, int8, max_sqnr_drop=0, max_size_growth=0, max_memory_growth=0)
    worse = etprof.check(int8, fp32, max_sqnr_drop=3)
    assert not worse and worse.layers["layer"][0].startswith("decoder.2")
    assert not etprof.check(fp32, int8, max_size_growth=10)
    with pytest.raises(etprof.EtprofError, match="only one of the two"):
        etprof.check(fp32, fp32["decoder"], max_size_growth=10)


def test_a_history_follows_the_whole_pipeline(fp32, int8, tmp_path):
    for name, run in {"a": fp32, "b": fp32, "c": int8}.items():
        run.save(tmp_path / f"{name}.json")
    table = etprof.history(tmp_path).table.set_index("file")
    assert table["series"].nunique() == 2
    for figure in ("et_ms", "sqnr_db", "pte_bytes"):
        assert table.loc["c.json", figure] == int8.summary[figure]


class Distinct(nn.Module):
    """Quantization makes close scores equal, so the result gets shorter."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)

    def forward(self, x):
        return {"scores": self.score(x).unique(), "rows": len(x)}


def test_a_result_that_changes_shape_is_judged_by_metrics_and_fails_the_gate(tmp_path):
    model, inputs = Distinct(), [torch.randn(400, 8)]
    metrics = {"kept": lambda reference, actual: len(actual) / len(reference)}
    exact = etprof.profile_pipeline(model, inputs, ["score"], metrics=metrics, runs=1)
    run = etprof.profile_pipeline(model, inputs, ["score"], "int8", metrics=metrics, runs=1)
    run = etprof.load(run.save(tmp_path / "run.json"))
    scores = run.outputs.set_index("output").loc["scores"]
    assert scores["shape_changes"] == 1 and scores["kept"] == scores["shape"][0] / 400 < 0.65
    assert np.isnan(run.summary["sqnr_db"]) and "changes shape" in repr(run)
    assert run.findings.query("code == 'result-changed'")["part"].tolist() == ["score"]
    assert any("'kept' failed on 'rows'" in note for note in run.notes)
    assert not etprof.check(run, exact, max_sqnr_drop=1000)
    assert etprof.check(run, run, max_sqnr_drop=0)
    assert np.isnan(etprof.history(tmp_path).table["sqnr_db"]).all()


def test_a_devices_times_are_not_added_to_this_machines(monkeypatch):
    monkeypatch.setitem(devices.DEVICES, "toy", "toys.device")
    model, inputs = nn.Linear(8, 8), [torch.randn(4, 8)]
    run = etprof.profile_pipeline(
        model, inputs, call=lambda m, x: m(m(x)), device="toy://box", runs=3
    )
    # The toy's untraced runs take 100 ms to load, and then 101, 102 and 103. It computes zeros.
    assert run.summary["et_ms"] == run.parts.loc["forward", "et_ms"] == 2 * 102
    assert np.isnan(run.summary["speedup"]) and run.summary["sqnr_db"] == 0
    assert "on toy://box" in repr(run)


def test_a_failed_export_gives_the_call_that_profiles_the_parts(sampler):
    model, inputs = sampler
    with pytest.raises(etprof.EtprofError) as failure:
        etprof.profile(model, inputs[0])
    assert "x.abs().max() > 1e6" in failure.value.cause
    (code,) = [each for each in advised_code.snippets(failure.value.advice) if "pipeline" in each]
    assert code == "etprof.profile_pipeline(model, [args], parts=['decoder', 'denoiser'])"


def test_the_advised_call_runs_for_a_method_with_keywords():
    class Scorer(Distinct):
        def best(self, x, scale):
            return max(self.score(x * scale).flatten().tolist()) or self.score(x)

    model, args, kwargs = Scorer(), (torch.randn(4, 8),), {"scale": 2}
    with pytest.raises(etprof.EtprofError) as failure:
        etprof.profile(model, args, kwargs, method="best")
    code = advised_code.snippets(failure.value.advice)[-1]
    run = eval(code, {"etprof": etprof, "model": model, "args": args, "kwargs": kwargs})
    assert list(run) == ["score"] and run.summary["sqnr_db"] > ROUNDING_DB


def test_the_search_for_parts_stops_at_its_time_limit(sampler, monkeypatch):
    monkeypatch.setattr("etprof.scenarios.pipeline.suggestion.TIME_LIMIT_S", 0)
    with pytest.raises(etprof.EtprofError, match="depends on the values") as failure:
        etprof.profile(sampler[0], sampler[1][0])
    assert "parts=[" not in failure.value.advice


@pytest.mark.slow
@pytest.mark.thorough
def test_faster_rcnn_is_profiled_with_no_parts_and_finds_the_same_boxes():
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        weights=None,
        weights_backbone=None,
        box_score_thresh=0.0,  # untrained, it would keep no box
        box_detections_per_img=10,
    ).eval()
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.train().momentum = None
    with torch.no_grad():
        model([torch.rand(3, 96, 96)])
    run = etprof.profile_pipeline(model.eval(), [([torch.rand(3, 96, 96)],)], runs=1)
    assert list(run) == ["backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor"]
    outputs = run.outputs.set_index("output")
    assert outputs.loc["0.boxes", "shape"] == (10, 4)
    assert outputs.loc["0.labels", "max_abs_error"] == 0 and run.summary["sqnr_db"] > ROUNDING_DB
