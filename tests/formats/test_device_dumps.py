"""Dumps as devices leave them: in a console log, wrapped, overwritten, and with several methods."""

import base64
import math

import pytest
import torch
from dumps import dump_bytes, run_of
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Lambda

import etprof
from etprof import EtprofError, cli
from etprof.formats import etdump

WRAP = 2**32


def operators(start=1000, **ticks):
    """A run of portable operators, by name."""
    events = []
    for index, (name, length) in enumerate(ticks.items()):
        for event in (f"native_call_{name}.out", "OPERATOR_CALL"):
            events.append((index, event, start, start + length))
        start += length
    return [*events, (-1, "Method::execute", events[0][2], start)]


def written(folder, content, name="dump"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else dump_bytes(content))
    return folder / name


def times(profile, column="et_ms"):
    return profile.kernels[column].tolist()


@pytest.fixture(scope="module")
def plain():
    return dump_bytes([operators(sin=300, cos=100)])


def log_of(dump, width=10**6):
    command = f'echo "{base64.b64encode(dump).decode()}'
    lines = ['I [executorch:runner.cpp:1] Model in 0x7000 "m"', "#[RUN THIS]"]
    lines += [command[at : at + width] for at in range(0, len(command), width)]
    lines[-1] += '" | base64 -d >etdump.bin'
    return [*lines, 'echo "AAECAw==" | base64 -d >debug_buffer.bin', "Program complete"]


LOGS = {
    "plain": lambda dump: "\n".join(log_of(dump)).encode(),
    "CRLF": lambda dump: "\r\n".join(log_of(dump)).encode(),
    "UTF-16": lambda dump: "\r\n".join(log_of(dump)).encode("utf-16"),
    "noise before": lambda dump: b"{\xff\xfe\x80\n" + "\n".join(log_of(dump)).encode(),
    "timestamps": lambda dump: "".join(f"[00:01.250] {e}\r\n" for e in log_of(dump, 80)).encode(),
    "clock": lambda dump: "".join(f"12:00:01.250 -> {e}\n" for e in log_of(dump, 80)).encode(),
    "lines between": lambda dump: "\nI watchdog: fed\n".join(log_of(dump, 80)).encode(),
}


@pytest.mark.parametrize("form", LOGS)
def test_a_console_log_is_read_as_its_dump(plain, tmp_path, form):
    log = written(tmp_path, LOGS[form](plain), "console.log")
    assert times(etprof.inspect(etdump=log, time_unit="cycles"), "et_cycles") == [300, 100]


def test_a_console_log_on_the_command_line_and_in_with_etdump(plain, tmp_path):
    log = written(tmp_path, LOGS["CRLF"](plain), "console.log")
    saved = tmp_path / "saved.json"
    assert cli.main(["inspect", str(log), "--time-unit", "cycles", "-o", str(saved)]) == 0
    assert times(etprof.load(saved), "et_cycles") == [300, 100]
    other = etprof.inspect(written(tmp_path, [operators(sin=1, cos=1)]))
    assert times(other.with_etdump(log, time_unit="ms")) == [300, 100]


def test_a_log_that_lost_part_of_its_dump_says_so(plain, tmp_path):
    lines = log_of(plain, 80)
    for damaged in (lines[:4], lines[:3] + lines[4:]):
        with pytest.raises(EtprofError, match=r"(?s)its header says.*cut short"):
            etprof.inspect(written(tmp_path, "\n".join(damaged).encode()))


def test_of_a_board_that_was_reset_the_last_dump_is_read(plain, tmp_path):
    lines = log_of(dump_bytes([operators(sin=1, cos=1)])) + log_of(plain)
    profile = etprof.inspect(written(tmp_path, "\n".join(lines).encode()), time_unit="ms")
    assert times(profile) == [300, 100] and "holds 2 dumps" in " ".join(profile.notes)


def wrapped(run):
    return [(index, name, start % WRAP, end % WRAP) for index, name, start, end in run]


@pytest.mark.parametrize("ticks", [(300, 100, 50), (2 * 10**9,) * 3], ids=["short", "over 2^32"])
def test_a_counter_that_wrapped_is_undone(tmp_path, ticks):
    run = operators(WRAP - 350, **dict(zip(("sin", "cos", "tan"), ticks)))
    profile = etprof.inspect(written(tmp_path, [wrapped(run)]), time_unit="cycles")
    assert times(profile, "et_cycles") == list(ticks)
    assert times(profile, "start_cycles") == [0, ticks[0], ticks[0] + ticks[1]]
    assert profile.measurement.trace.totals == (sum(ticks),)
    assert "wrapped" in " ".join(profile.notes)


@pytest.mark.parametrize("start", [1000, 2**40])
def test_an_event_that_ends_before_it_starts_is_not_taken_for_a_wrap(tmp_path, start):
    run = [(0, "OPERATOR_CALL", start + 20, start + 10), (-1, "Method::execute", start, start + 30)]
    with pytest.raises(EtprofError, match="ends before it starts"):
        etprof.inspect(written(tmp_path, [run]))


def test_an_old_tail_is_ignored_but_a_second_dump_is_not(plain, tmp_path):
    older = dump_bytes([operators(sin=7, cos=7)] * 5)
    profile = etprof.inspect(written(tmp_path, plain + older[len(plain) :]), time_unit="ms")
    assert times(profile) == [300, 100] and "were ignored" in " ".join(profile.notes)
    with pytest.raises(EtprofError, match="another dump follows"):
        etprof.inspect(written(tmp_path, plain + older, "two"))


def test_ticks_that_are_all_zero_are_no_times_and_say_why(tmp_path):
    profile = etprof.inspect(written(tmp_path, [operators(0, sin=0, cos=0)]), time_unit="cycles")
    assert math.isnan(profile.summary["et_cycles"]) and profile.kernels["et_cycles"].isna().all()
    assert "timer did not run" in repr(profile) and profile._repr_html_()
    assert etprof.load(profile.save(tmp_path / "saved.json")).notes == profile.notes


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """`forward` and `twin` have the same operators. `size` is a getter."""
    from executorch.exir import to_edge

    functions = {
        "forward": lambda m, x: x.sin().cos(),
        "twin": lambda m, x: x.sin().cos(),
        "short": lambda m, x: x.sin(),
        "other": lambda m, x: x.tan(),
    }
    exported = {k: torch.export.export(Lambda(f), (torch.ones(2),)) for k, f in functions.items()}
    manager = to_edge(exported, constant_methods={"size": 2}, generate_etrecord=True)
    manager = manager.to_executorch()
    folder = tmp_path_factory.mktemp("methods")
    manager.get_etrecord().save(folder / "etrecord")
    return {"pte": written(folder, manager.buffer, "pte"), "etrecord": folder / "etrecord"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    runs = (
        [run_of()] * 2 + [operators(sin=2000, cos=300)] + [operators(sin=100), operators(tan=5)] * 3
    )
    return written(tmp_path_factory.mktemp("mixed"), runs)


@pytest.mark.parametrize("files", [("pte",), ("etrecord",), ("pte", "etrecord")], ids="+".join)
@pytest.mark.parametrize(
    ("method", "expected"), [(None, [2000, 300]), ("short", [100]), ("other", [5])]
)
def test_method_picks_its_own_runs(program, mixed, files, method, expected):
    given = {name: program[name] for name in files}
    profile = etprof.inspect(mixed, **given, method=method, time_unit="ms")
    assert times(profile) == expected and profile.summary["et_ms"] == sum(expected)
    assert "Left out: runs 0 to 1 (0 ms), with no operator" in " ".join(profile.notes)


def test_with_etdump_takes_the_runs_of_the_profiles_method(program, mixed):
    profile = etprof.inspect(pte=program["pte"], method="short").with_etdump(mixed, time_unit="ms")
    assert times(profile) == [100] and profile.summary["runs"] == 3
    assert "runs 4, 6, 8 (5 ms), of 'other'" in " ".join(profile.notes)


def test_a_dump_alone_gives_the_runs_with_the_most_time_and_cannot_follow_a_name(mixed):
    assert times(etprof.inspect(mixed, time_unit="ms")) == [2000, 300]
    assert times(etprof.inspect(mixed, time_unit="ms", dump_runs=[4, 6])) == [5]
    with pytest.raises(EtprofError, match="does not say which are of 'short'"):
        etprof.inspect(mixed, method="short")


@pytest.fixture(scope="module")
def generation(tmp_path_factory):
    """A getter, a prefill and three decode steps."""
    runs = [run_of(), operators(sin=900, cos=100), *[operators(sin=9, cos=1)] * 3]
    return written(tmp_path_factory.mktemp("generation"), runs)


def test_dump_runs_parts_prefill_from_decode(generation, tmp_path):
    read = etprof.inspect(generation, time_unit="ms")
    assert "Run 1 (1,000 ms) and runs 2 to 4 (10 ms) have the same events" in " ".join(read.notes)
    assert times(etprof.inspect(generation, time_unit="ms", dump_runs=1)) == [900, 100]
    decode = read.with_etdump(generation, time_unit="ms", dump_runs=slice(2, None))
    assert times(decode) == [9, 1] and "same events" not in " ".join(decode.notes)
    saved = tmp_path / "prefill.json"
    cli.main(["inspect", str(generation), "--time-unit=ms", "--dump-runs=:2", "-o", str(saved)])
    assert times(etprof.load(saved)) == [900, 100]


@pytest.mark.parametrize("kind", ["pte", "etrecord"])
def test_methods_that_look_alike_and_differ_in_time_are_not_guessed(program, generation, kind):
    program = {kind: program[kind]}
    with pytest.raises(EtprofError, match=r"(?s)same events as 'forward'.*dump_runs="):
        etprof.inspect(generation, **program, method="twin")
    picked = etprof.inspect(generation, **program, method="twin", time_unit="ms", dump_runs=1)
    assert times(picked) == [900, 100]


@pytest.mark.parametrize("choice", [5, slice(9, None), [], "all", 1.5])
def test_dump_runs_that_pick_nothing_are_refused(generation, choice):
    with pytest.raises(EtprofError, match="has runs 0 to 4"):
        etprof.inspect(generation, dump_runs=choice)


@settings(max_examples=20)
@given(st.lists(st.sampled_from(["sin", "cos", "é0", "gemm"]), min_size=1, max_size=30))
def test_names_of_one_length_are_told_apart_in_any_order(tmp_path_factory, names):
    run = run_of(*((instruction, name, 5) for instruction, name in enumerate(names)))
    trace = etdump.read(written(tmp_path_factory.mktemp("names"), [run, run]))
    assert [event.name for event in trace.events] == names
