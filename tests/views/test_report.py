import html
import re
from dataclasses import replace

import handmade
import pytest

from etprof import EtprofError
from etprof.analysis.tables import Tables
from etprof.results.profile import Profile
from etprof.views import report


def visible(markup):
    return " ".join(
        html.unescape(re.sub(r"(?s)<(style|script)>.*?</\1>|<[^>]+>", " ", markup)).split()
    )


@pytest.mark.parametrize("render", [report.page, report.cell])
@pytest.mark.parametrize("case", handmade.CASES)
def test_it_names_its_source_and_loads_nothing(render, case):
    tables = Tables(handmade.CASES[case]())
    markup = render(tables)
    assert tables.timing_source in visible(markup)
    assert not re.search(r"\bnan\b|<img|https?://|url\(|@import", markup)


@pytest.mark.parametrize("render", [report.page, report.cell])
def test_a_hostile_name_is_escaped_everywhere(render):
    markup = render(
        Tables(
            replace(handmade.CASES["hostile"](), title=handmade.HOSTILE, notes=(handmade.HOSTILE,))
        )
    )
    assert "<img" not in markup
    assert handmade.layer_id(handmade.HOSTILE) in visible(markup)


def test_the_verdict_and_the_findings_come_before_the_charts():
    tables = Tables(handmade.chain())
    page = visible(report.page(tables))
    assert (
        page.index("2.00× faster")
        < page.index(tables.findings["message"][0])
        < page.index("Latency by layer")
    )


def test_no_absolute_path_is_left():
    secret = "/home/someone/net.pte"
    measurement = replace(
        handmade.chain(title=secret),
        notes=(f"Reading {secret} failed",),
        environment={"at": secret},
    )
    page = report.page(Tables(measurement))
    assert "someone" not in page
    assert "Reading net.pte failed" in page


def test_a_backends_own_figures_and_columns_appear():
    page = visible(report.page(Tables(handmade.estimated())))
    assert all(
        part in page
        for part in ("SRAM peak 2.00 MiB", "Memory mode Shared_Sram", "Novel 5.00 KiB", "3.00 KiB")
    )
    assert "ExecuTorch (estimate)" in page
    assert "Speed-up" not in page


def test_a_report_replaces_a_report_and_nothing_else(tmp_path):
    path = Profile(handmade.chain(title="First")).to_html(tmp_path / "page.html")
    assert "Second" in Profile(handmade.chain(title="Second")).to_html(path).read_text()
    path.write_text("<html>mine</html>")
    with pytest.raises(EtprofError, match="did not make"):
        Profile(handmade.chain()).to_html(path)
