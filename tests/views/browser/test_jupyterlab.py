import handmade
import pytest
from front_ends import PATIENCE_MS, command
from playwright.sync_api import expect

from etprof.results.profile import Profile

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(browser, jupyter):
    folder = jupyter.folder
    Profile(handmade.chain((*handmade.MODULES, handmade.HOSTILE))).save(folder / "saved.json")
    cells = [
        "import etprof; profile = etprof.load('saved.json'); profile",
        "profile.plot.latency()",
        "import matplotlib.pyplot as plt; plt.close(plt.figure()); profile.plot.error()",
        "profile.explore()",
    ]
    with jupyter.notebook(browser, "outputs", cells) as page:
        errors = page.locator(".jp-OutputArea").get_by_text("Traceback")
        page.locator(".etprof-explorer").or_(errors).wait_for()
        assert not errors.all_inner_texts()
        yield page


def test_a_bare_profile_shows_names_as_text_and_not_as_tex(page):
    summary = page.locator(".jp-OutputArea").first
    assert handmade.layer_id(handmade.HOSTILE) in summary.locator(".bars th").all_inner_texts()
    assert summary.locator("img, mjx-container").count() == 0


def test_a_plot_shows_once_with_pyplot_and_without(page):
    assert [page.locator(".jp-OutputArea").nth(cell).locator("img").count() for cell in (1, 2)] == [
        1,
        1,
    ]


def test_the_explorer_regroups_drills_down_and_shows_a_layer(page):
    page.locator(".etprof-explorer").get_by_role("button", name="Latency").click()
    latency, detail = page.locator(".etprof-latency"), page.locator(".etprof-detail")
    latency.get_by_role("button", name=handmade.HOSTILE).click()
    detail.get_by_role("heading", name=handmade.HOSTILE).wait_for()
    assert page.locator(".etprof-explorer").locator("img, mjx-container").count() == 0

    latency.get_by_label("Group by").select_option(label="Module")
    latency.get_by_role("button", name="block (3)").click()
    latency.get_by_role("button", name="block.0 (2)").click()
    latency.get_by_text("in block.0.").wait_for()
    latency.get_by_role("button", name="block.0.norm:layer_norm#0").click()
    detail.get_by_role("heading", name="block.0.norm:layer_norm#0").wait_for()
    for expected in (
        "Kernel layer_norm #2",
        "aten::layer_norm",
        "net.py:2",
        "Spread over runs",
        "3.00 ms",
    ):
        assert expected in detail.inner_text()


NET = """%load_ext etprof
import time, torch, etprof
class Net(torch.nn.Linear):
    pause = 0
    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x).tanh()
model = Net(4, 4).eval()"""


def test_a_real_run_leaves_only_its_result_and_a_mistake_or_stop_only_a_few_lines(browser, jupyter):
    with jupyter.notebook(browser, "real", [NET]) as page:

        def run(code):
            page.keyboard.insert_text(code)
            page.keyboard.press("Shift+Enter")
            return page.locator(".jp-Cell", has_text=code).locator(".jp-OutputArea")

        result = run("etprof.profile(model, torch.ones(4), runs=3).layers.source.tolist()")
        expect(result).to_contain_text("In[1]:7: return super()", timeout=PATIENCE_MS)
        assert "[00:" not in result.inner_text()
        for code, cause in (
            ("%etprof --recipie int8 model(x)", "no flag --recipie"),
            ("%etprof model(torch.ones(5))", "failed"),
        ):
            error = run(code)
            expect(error).to_contain_text(cause, timeout=PATIENCE_MS)
            assert len(error.inner_text().splitlines()) <= 10

        slow = run("model.pause = 60; etprof.profile(model, torch.ones(4))")
        expect(slow).to_contain_text("0/4 [00:03]", timeout=PATIENCE_MS)
        command(page, "kernelmenu:interrupt")
        expect(slow).to_contain_text("stopped at this step: Exporting", timeout=PATIENCE_MS)
        assert len(slow.inner_text().strip().splitlines()) == 2

        command(page, "docmanager:save")
        assert "widget-view" not in (jupyter.folder / "real.ipynb").read_text()
