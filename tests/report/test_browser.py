"""The page in a real browser, far from the folders that it was made of."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from pyrl.cli.main import main
from tests.report.browser import chromium_tab
from tests.report.folders import MARKUP, RUN_V1, real_video, write_evaluation, write_run

pytestmark = pytest.mark.slow
CLOSING = "</pre></title></style><script>document.title='ran'</script>"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    with chromium_tab(folder / "profile") as tab:
        video = real_video(folder / "video.mp4")
        for seed in (0, 1):
            run = write_run(folder / "runs" / f"{MARKUP}_{seed}", [0, seed / 2, 1], note={MARKUP: CLOSING})
        write_evaluation(run, MARKUP, 300, [False, True], video)
        assert main(["report", str(folder / "runs"), str(RUN_V1), "-o", str(folder / "report.html")]) == 0
        shutil.rmtree(folder / "runs")
        tab.resize(1200)
        tab.open(folder / "report.html")
        yield tab


def each(tab, selector, expression):
    return tab.evaluate(f"Promise.all([...document.querySelectorAll('{selector}')].map({expression}))")


def test_the_page_asks_for_nothing_and_logs_no_error(tab):
    urls = [event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")]
    assert [url.rsplit("/", 1)[-1] for url in urls if not url.startswith("data:")] == ["report.html"]
    assert tab.seen("Log.entryAdded") == []


def test_the_charts_are_drawn_with_a_band(tab):
    count_band_pixels = """image => {
        const canvas = new OffscreenCanvas(image.width, image.height).getContext('2d');
        canvas.drawImage(image, 0, 0, image.width, image.height);
        const pixels = canvas.getImageData(0, 0, image.width, image.height).data;
        const isBand = at => [209, 230, 241].every((level, i) => Math.abs(pixels[at + i] - level) < 3);
        return [image.alt, pixels.filter((_, at) => at % 4 == 0 && isBand(at)).length > 5000];
    }"""
    assert dict(each(tab, "img", count_band_pixels)) == {
        "Evaluation success against steps": True,
        "Evaluation success against wall time": True,
        "Training success against steps": False,
        "Training success against wall time": False,
    }


def test_a_success_and_a_failure_play(tab):
    play = "video => video.play().then(() => [video.videoWidth, video.duration])"
    assert each(tab, "video", play) == [[64, 0.5]] * 2
    assert each(tab, "figcaption b", "label => label.textContent") == ["Success", "Failure"]


def test_names_and_config_text_stay_text(tab):
    assert each(tab, "script, [onerror]", "element => element.outerHTML") == []
    assert tab.evaluate("document.title").startswith(f"pyrl report: {MARKUP}")
    assert each(tab, ".legend li", "item => item.textContent")[0] == f"{MARKUP} (2 runs)"
    assert {f"note.{MARKUP}", repr(CLOSING)} <= set(each(tab, "#configs code", "code => code.textContent"))
    assert CLOSING in each(tab, "pre", "block => block.textContent")[0]


@pytest.mark.parametrize("width", [380, 1200])
def test_the_page_is_no_wider_than_the_window(tab, width):
    tab.resize(width)
    assert tab.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize(("scheme", "paper"), [("dark", [22, 24, 28]), ("light", [255, 255, 255])])
def test_page_and_charts_follow_the_colour_scheme(tab, scheme, paper):
    tab.resize(1200)
    tab.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
    tab.evaluate("document.querySelector('img').scrollIntoView()")
    box = tab.evaluate("document.querySelector('img').getBoundingClientRect().toJSON()")
    screen = Image.open(io.BytesIO(base64.b64decode(tab.call("Page.captureScreenshot")["data"]))).convert(
        "RGB"
    )
    chart = np.asarray(screen.crop([round(box[side]) for side in ("left", "top", "right", "bottom")]), int)
    assert list(screen.getpixel((2, 2))) == np.median(chart, axis=(0, 1)).tolist() == paper
    # The axis labels along the left edge stand out.
    assert np.abs(chart[:, :40] - paper).max() > 150
    ink = tab.evaluate("getComputedStyle(document.querySelector('td')).color.match(/[0-9]+/)[0]")
    assert abs(int(ink) - paper[0]) > 150


def test_the_failure_stands_beside_the_success(tab):
    tab.resize(1200)
    success, failure = each(tab, "video", "video => video.getBoundingClientRect().toJSON()")
    assert success["top"] == failure["top"] and success["right"] < failure["left"]
