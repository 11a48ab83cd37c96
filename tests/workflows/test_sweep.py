import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import handmade
import pytest
import sweep_models

import etprof
from etprof.workflows import sweep

MODELS = {"a": ("a", 0), "b/..": lambda: {"model": "b", "args": 0}}


@pytest.fixture
def calls(monkeypatch):
    """Stands in for `profile`. The recipe "stop" is a Ctrl-C at first, and "bad" always fails."""
    seen, running = [], threading.Lock()

    @wraps(etprof.profile)
    def profile(model, args, recipe, **_):
        assert running.acquire(blocking=False), "two jobs ran at once"
        time.sleep(0.02)
        running.release()
        seen.append((model, recipe))
        if recipe == "stop" and len(seen) == 2:
            raise KeyboardInterrupt
        if recipe == "bad":
            raise etprof.EtprofError("Lowering", "it broke")
        return etprof.Profile(handmade.chain())

    monkeypatch.setattr(sweep, "profile", profile)
    return seen


def test_a_stopped_sweep_resumes(calls, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        etprof.sweep(MODELS, ["int8", "stop"], out=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    result = etprof.sweep(MODELS, ["int8", "stop"], out=tmp_path)
    assert calls[2:] == [("a", "stop"), ("b", "int8"), ("b", "stop")]
    assert result.table["et_ms"].to_dict() == {
        (model, name): 15 for model in MODELS for name in ("int8", "stop")
    }
    assert len(list(tmp_path.glob("*.json"))) == 4


def test_a_failure_is_tried_again_and_so_is_another_recipe_under_an_old_name(calls, tmp_path):
    first = etprof.sweep({"a": MODELS["a"]}, {"x": "int8", "y": "bad"}, out=tmp_path)
    assert first["a"].table["error"].tolist() == ["", "Lowering failed: it broke"]
    etprof.sweep({"a": MODELS["a"]}, {"x": "fp16", "y": "bad"}, out=tmp_path)
    assert [recipe for _, recipe in calls] == ["int8", "bad", "fp16", "bad"]


def test_jobs_on_one_host_take_turns(calls, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        result = etprof.sweep(MODELS, ["fp32", "int8"], out=tmp_path, executor=pool)
    assert result.table["error"].tolist() == [""] * 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"models": []}, "models is a list"),
        ({"models": {"a": 3}}, "given as a int"),
        ({"executor": 3}, "executor is a int"),
        ({"run": 3}, "no argument 'run'"),
        ({"calibration": iter([])}, "only once"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause, tmp_path):
    with pytest.raises(etprof.EtprofError, match=cause):
        etprof.sweep(**{"models": MODELS, "out": tmp_path} | arguments)


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_a_dask_cluster_loses_no_result_with_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    out, log, gate = tmp_path / "out", tmp_path / "log", tmp_path / "gate"
    log.touch()
    gate.touch()
    # Whichever job starts second is held at the gate, where its worker is killed.
    models = {
        f"width {width}": partial(sweep_models.linear, width, log, gate) for width in (8, 16, 24)
    }
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": tmp_path / "dask",
        "memory_limit": 0,
    }

    def started():
        return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]

    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):
        workers = set(client.run(os.getpid).values())
        running = background.submit(
            etprof.sweep, models, ["fp32"], out=out, executor=client, runs=3
        )
        try:
            wait_for(
                lambda: running.done() or (len(started()) == 2 and list(out.glob("width*.json")))
            )
            finished = {file: file.read_bytes() for file in out.glob("width*.json")}
            (first, _), (interrupted, pid) = started()
            assert pid in workers and len(finished) == 1
            wait_for(lambda: not any(client.has_what().values()))  # so that none is made again
            os.kill(pid, signal.SIGKILL)
        finally:
            gate.unlink()
        result = running.result()

    assert result.table["error"].tolist() == [""] * 3 and result.table["et_ms"].gt(0).all()
    assert all(file.read_bytes() == content for file, content in finished.items())
    widths = [width for width, _ in started()]
    assert (widths.count(first), widths.count(interrupted), len(widths)) == (1, 2, 4)
