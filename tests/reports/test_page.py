"""The report, in headless Chromium."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import open_data
from habitat_sdb.drawing.canvas import Box, Canvas
from habitat_sdb.drawing.typography import shaped, shaped_width

HOSTILE = [
    '</script><img src=x onerror="alert(1)"> <!--',
    "=HYPERLINK(A1)+1",
    r"$\frac{1}{$ \input{x} 50%",
    "స్నానాలగది దాటి ఆగండి",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking", "--disable-component-update"]
        )


@pytest.fixture
def opened(browser):
    """Opens a page. Afterwards, it must have asked for nothing else and complained of nothing."""
    page, problems = browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith("data:") or r.is_navigation_request() or problems.append(r.url))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    assert not problems


def test_two_runs_and_every_control(cli, opened, tmp_path):
    short = ["train.batch_size=8", "eval.episodes=48", "train.sample_weight=0"]
    cli(
        "train",
        "demo",
        "policy=navgpt2",
        *short,
        "train.iterations=3",
        "eval.thoughts=true",
        "--out",
        tmp_path / "thinker",
    )
    federated = [
        "federated.rounds=3",
        "federated.participation=1",
        "federated.clients=[demo00,demo01]",
        "federated.local_epochs=1",
    ]
    cli("train", "demo_pfednavi", *short, *federated, "--out", tmp_path / "homes")
    assert (
        cli(
            "report",
            tmp_path / "thinker",
            tmp_path / "homes",
            "--out",
            tmp_path / "r.html",
            "--figures",
            tmp_path / "figures",
        )[0]
        == 0
    )
    page, names = opened(tmp_path / "r.html"), ["learning", "spcr", "routes", "steps", "clients", "layers", "houses"]
    assert (
        page.eval_on_selector_all("figure", "all => all.filter(f => f.firstChild.naturalWidth).map(f => f.id)") == names
    )
    assert all((tmp_path / "figures" / f"{name}.{kind}").stat().st_size for name in names for kind in ("pdf", "png"))

    scores = {}
    for run in ("thinker", "homes"):
        file = next((tmp_path / run / "predictions").glob("val_unseen*"))
        cli(
            "score",
            file,
            "--dataset",
            "demo",
            "--split",
            "val_unseen",
            "--partial",
            "--per-episode",
            tmp_path / "each.json",
        )
        scores[run] = np.array([row["sr"] for row in json.loads((tmp_path / "each.json").read_text())])
        assert f"{100 * scores[run].mean():.1f}" in page.locator("#scores tr", has_text=run).first.inner_text()
    for choice, count in (
        ("success of homes", scores["homes"].sum()),
        ("disagreement on success", (scores["homes"] != scores["thinker"]).sum()),
        ("all episodes", 48),
    ):
        page.select_option("#outcome", label=choice)
        assert page.locator("#list tbody tr").count() == count > 0
    page.select_option("#house", "demo25")
    assert {row.split("\t")[1] for row in page.locator("#list tbody tr").all_inner_texts()} == {"demo25"}

    trajectory = next(
        p for p in json.loads(file.read_text()) if p["instr_id"].startswith("25") and len(p["trajectory"]) > 2
    )
    page.fill("#search", trajectory["instr_id"])
    page.locator("#list tbody tr").first.click()
    for act, step in (
        (lambda: None, 0),
        (lambda: page.click("#next"), 1),
        (lambda: page.keyboard.press("ArrowRight"), 2),
        (lambda: page.click("#back"), 1),
        (lambda: page.fill("#step", "0"), 0),
    ):
        act()
        assert page.locator(".walk").last.get_attribute("data-viewpoint") == trajectory["trajectory"][step][0]
    thinker = page.locator(".walk").first
    assert thinker.locator("image").count() and "%" in thinker.locator(".options").inner_text()
    assert "confidence" in thinker.locator(".hypotheses").inner_text() and page.locator("#map polyline").count() > 5


def test_a_bare_file_needs_no_pictures_and_hostile_text_stays_text(cli, opened, tmp_path):
    demo = open_data(DataConfig(), "demo")
    record = json.loads(demo.annotations("demo", "val_unseen").read_text())[0] | {"instructions": HOSTILE}
    (tmp_path / "datasets" / "r2r").mkdir(parents=True)
    (tmp_path / "datasets" / "r2r" / "R2R_val_unseen.json").write_text(json.dumps([record]))
    (tmp_path / "connectivity").symlink_to(demo.roots[0] / "connectivity")
    nested = [{"instr_id": f"{record['path_id']}_{n}", "trajectory": [[v] for v in record["path"]]} for n in range(4)]
    (file := tmp_path / "<b>$\\x$.json").write_text(json.dumps(nested))
    assert cli("report", file, "--data", tmp_path, "--out", tmp_path / "r.html", "--figures", tmp_path)[0] == 0
    page = opened(tmp_path / "r.html")
    assert page.inner_text("h1") == file.name and page.locator("#list td.words").all_inner_texts() == HOSTILE
    for number, text in enumerate(HOSTILE):
        page.locator("#list tbody tr").nth(number).click()
        assert page.inner_text("#instruction") == text
    assert page.evaluate("document.fonts.ready.then(fonts => [...fonts].map(font => font.status))") == ["loaded"]
    cells = [
        row["instruction"] for row in csv.DictReader((tmp_path / "episodes.csv").read_text("utf-8-sig").splitlines())
    ]
    assert cells == [HOSTILE[0], f"'{HOSTILE[1]}", *HOSTILE[2:]]


def test_videos_shape_telugu_and_hindi():
    import matplotlib

    if matplotlib.__version_info__ < (3, 11):
        pytest.skip("needs Matplotlib 3.11")
    # A conjunct stacks or fuses, and so is far narrower than its letters side by side.
    for conjunct, letters in (("ట్ట", "టట"), ("क्ष", "कष")):
        assert shaped_width(conjunct, 40) < 0.8 * shaped_width(letters, 40)
    assert shaped("క", 40).tobytes() != shaped("గ", 40).tobytes()
    for text in HOSTILE:
        canvas = Canvas(Image.new("RGB", (400, 100)), 1)
        canvas.paragraph(Box(0, 0, 400, 100), f"é {text}", 20)
        assert (np.asarray(canvas.image)[..., 0] > 128).sum() > 300
