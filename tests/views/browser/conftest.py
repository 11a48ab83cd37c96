import shutil

import front_ends
import pytest

from etprof import Comparison, Profile
from etprof.records.measurement import Measurement


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "the browser tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=front_ends.QUIET)


@pytest.fixture(scope="session")
def jupyter(tmp_path_factory):
    with front_ends.serve(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. The test fails on a logged error, a dialog or a request."""
    trouble = []

    def opened(measurement, **options):
        if isinstance(measurement, dict):
            result = Comparison({name: Profile(each) for name, each in measurement.items()})
        elif isinstance(measurement, Measurement):
            result = Profile(measurement)
        else:
            result = measurement  # a result of any kind
        address = result.to_html(tmp_path / "report.html").as_uri()
        page = browser.new_page(**options)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url != address and trouble.append(request.url))
        page.goto(address)
        return page

    yield opened
    for context in browser.contexts:
        context.close()
    assert not trouble
