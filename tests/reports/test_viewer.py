"""The page on eight hand-made predictions files, in headless Chromium."""

import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from habitat_sdb.reports.escaping import latex
from tests.reports.scripted import HOSTILE, HOSTILE_NAME, PATHS, csv_rows, overflows, saved, table_of

TWO_RUNS = "hide=3-4-5-6-7-8"


@pytest.fixture
def first(scripted):
    return f"{scripted.records[0]['path_id']}_0"


@pytest.fixture
def page(opened, scripted, first):
    return opened(scripted.page, f"#{TWO_RUNS}&episode={first}")


def wait_for_address(page, part):
    page.wait_for_url(lambda url: part in url)


def test_a_walk_cut_off_by_the_step_limit_keeps_its_last_move_and_chose_no_stop(page, scripted):
    start, second, third = scripted.path[:3]
    wanderer = page.locator(".walk").nth(1)
    options = table_of(page, ".options")
    assert len(options) == len(scripted.house) - 1 > 5 and options[-1][::2] == ["stop", "0.1%"]
    assert wanderer.locator(".options .chosen .badge").inner_text() == str(second)
    assert wanderer.locator(".marker.chosen").inner_text().split() == [str(second), "90%"]
    numbered = {str(start), *(row[0].split()[0] for row in options[:-1])}
    assert set(page.locator("#map .number").all_text_contents()) == numbered
    places = page.eval_on_selector_all(
        "#map .number text", "all => all.map(t => [t.getAttribute('x'), t.getAttribute('y')])"
    )
    assert np.abs(np.array(places, float) - 180).max() < 172
    assert wanderer.locator(".options button").first.get_attribute("title").endswith("_0-step1-run2.csv")

    page.click("#step-buttons >> text=3")
    assert table_of(page, ".options")[0][::2] == [f"{third} far", "97.5%"]
    assert wanderer.locator(".marker", has_text="visited").inner_text().split() == [str(second), "visited"]
    assert "step limit" in wanderer.inner_text() and not wanderer.locator(".options .chosen, .marker.chosen").count()
    assert wanderer.get_attribute("data-viewpoint") == scripted.house.viewpoints[start]
    page.click("#step-buttons >> text=end")
    assert wanderer.get_attribute("data-viewpoint") == scripted.house.viewpoints[second]
    assert str(second) in page.locator("#map .number").all_text_contents()
    assert page.locator("#map .route").nth(1).get_attribute("d").count("L") == 5  # three hops and two corners
    page.select_option("#show", label="ended at the step limit")
    assert len(table_of(page, "#list")) == 1
    page.select_option("#show", label="disagreement on success")
    assert table_of(page, "#list")
    page.uncheck("#run-choices >> text=wanderer")
    assert not table_of(page, "#list")


def test_the_step_where_runs_part_and_where_sdb_changed_the_move_is_marked(page, scripted):
    start, _, third = scripted.path[:3]
    assert page.inner_text("#step-buttons .parting") == "2◆" and page.inner_text("#step-buttons").count("◆") == 1
    assert not page.locator(".flag").count()
    page.click("text=The runs part at step 2")
    assert page.locator(".flag").all_inner_texts() == ["parts here", "parts here", "◆ SDB changed the move"]
    assert table_of(page, ".hypotheses") == [
        ["anchor", str(third), "0.300", "1.000", "-0.500", "1.000"],
        ["shift 1", str(start), "0.500", "0.900", "-0.200", "0.800"],
        ["shift 2", "stop", "0.200", "0.700", "-0.900", "0.600"],
    ]
    assert "shift 1" in page.inner_text(".hypotheses .chosen") and "entropy" in page.inner_text("#sdb-glossary")
    page.uncheck("#run-choices >> text=wanderer")
    page.check("#run-choices >> text=_other0")
    assert page.locator(".walk").count() == 2 and page.is_hidden("#parting")


def test_the_viewer_shows_the_houses_own_numbers(opened, scripted, first, tmp_path):
    numbers = json.dumps([str(900 + index) for index in range(99)])
    renumbered = re.sub(r'"numbers":\[.*?\]', f'"numbers":{numbers}', scripted.page.read_text())
    (tmp_path / "r.html").write_text(renumbered)
    page = opened(tmp_path / "r.html", f"#{TWO_RUNS}&episode={first}")
    shown = set(page.locator(".badge, #map .number").all_text_contents()) - {"stop"}
    assert min(map(int, shown)) >= 900 and page.inner_text(".action") == f"goes to {900 + scripted.path[1]}"


def test_the_table_says_whether_sdb_does_anything(page):
    assert dict(table_of(page, "#sdb")) == {
        "Hypotheses": "3",
        "Steps": "3",
        "Largest weight, median over steps": "0.500",
        "Cosine distance of a shift from the anchor, mean": "0.2000",
        "Steps at which they disagree on the move (%)": "33.3",
        "Steps at which the move is not the anchor's (%)": "33.3",
        "Good moves: those that SDB made (%)": "66.7",
        "Good moves: always the anchor (%)": "100.0",
        "Good moves: the best fixed hypothesis (%)": "100.0",
        "Good moves: the best hypothesis at each step (%)": "100.0",
        "The best fixed hypothesis": "anchor",
    }


def test_the_difference_is_scipys_paired_interval_over_paths(page, scripted):
    head, *rows = csv_rows((scripted.folder / "episodes.csv").read_bytes())
    oracle, wanderer = (
        np.array([100 * float(row[head.index("spl")]) for row in rows if row[0] == name]).reshape(PATHS, 4).mean(1)
        for name in ("oracle.json", "wanderer.json")
    )
    low, high = stats.ttest_rel(wanderer, oracle).confidence_interval()
    head, mean, interval, *others = csv_rows(saved(page, "#differences", "CSV"))
    column = head.index("SPL (%) ↑")
    assert (mean[column], interval[column]) == (f"{(wanderer - oracle).mean():.1f}", f"[{low:.1f}, {high:.1f}]")
    assert high < 0 and mean[column] in page.locator("#differences .strong").all_inner_texts()
    assert head[0] == "Run minus oracle.json"
    assert f"{{[}}$-${-low:.1f}, $-${-high:.1f}{{]}}" in saved(page, "#differences", "LaTeX").decode()
    # One path has no interval, and is compared only with the same path.
    assert [row[1:] for row in others] == [["1", *["0.00"] * 2, *["0.0"] * 6]] * 6
    assert "NE (m) ↓ Navigation error" in page.inner_text("#glossary")


def test_back_undoes_a_search_and_the_keys(page, first):
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    page.locator("#search").press_sequentially("bed")
    wait_for_address(page, "search=bed")
    page.go_back()
    assert not page.input_value("#search") and page.inner_text("#where").startswith("Step 3")
    page.go_back()
    assert page.inner_text("#where").startswith("Step 1") and page.inner_text("#episode-name").startswith(first)
    assert not page.inner_text("#missing")


def test_search_finds_words_in_any_order(page):
    for words, count in (("sofa walk", PATHS - 1), ("red sofa ", PATHS - 1), (" SOFA", PATHS - 1), ("sofa bed", 0)):
        page.fill("#search", words)
        assert page.inner_text("#count") == f"{count} of {4 * PATHS} episodes"
        assert len(table_of(page, "#list")) == count


def test_everything_works_by_keyboard(page, scripted):
    press = page.keyboard.press
    for key, where in (("ArrowRight", "Step 2"), ("ArrowLeft", "Step 1"), ("p", "Step 2")):
        press(key)
        assert page.inner_text("#where").startswith(where)
    for key in ("/", "b", "e", "d", "Enter", "ArrowDown"):
        press(key)
    assert page.inner_text("#episode-name").startswith(f"{scripted.records[2]['path_id']}_1")
    press("End")
    assert page.inner_text("#episode-name").startswith(f"{scripted.records[-1]['path_id']}_1")
    for key, focused in (
        ("Tab", "back"),
        ("Tab", "next"),
        ("Enter", "next"),
        ("Shift+Tab", "back"),
        ("Shift+Tab", "list"),
    ):
        press(key)
        assert page.evaluate("document.activeElement.id") == focused
    assert page.inner_text("#where").startswith("Step 2")


def test_the_list_keeps_its_heading_and_its_place(page):
    box = page.locator("#list-box")
    box.evaluate("box => box.scrollTop = box.scrollHeight")
    page.locator("#row-130").click()
    place = box.evaluate("box => box.scrollTop")
    page.click("#row-129")
    page.click("#next")
    assert box.evaluate("box => box.scrollTop") == place > 1000
    assert page.get_attribute('#list [aria-selected="true"]', "id") == "row-129"
    assert abs(page.locator("#list th").first.bounding_box()["y"] - box.bounding_box()["y"]) < 3


def test_the_address_holds_the_filters_the_episode_and_the_step(page, scripted, opened):
    def state():
        fields = [page.input_value(f"#{name}") for name in ("house", "show", "search")]
        return [*fields, *(page.inner_text(f"#{name}") for name in ("count", "episode-name", "where"))]

    at_first = state()
    page.select_option("#house", scripted.records[-1]["scan"])
    in_one_house = state()
    page.select_option("#show", label="success of wanderer.json")
    page.fill("#search", "the bed")
    page.click("#row-1")
    page.click("#next")
    wait_for_address(page, "step=2")
    at_last = state()
    page.reload()
    assert state() == at_last != in_one_house != at_first
    page.goto("about:blank")
    for expected in (at_last, None, None, None, in_one_house, at_first):
        page.go_back()
        assert expected is None or state() == expected
    assert (
        opened(scripted.page, "#set=constructor&house=x&show=y&episode=z&step=99")
        .inner_text("#count")
        .startswith("180")
    )
    assert all(part in page.inner_text("#missing") for part in ("no episode “z”", "no house “x”", "no filter “y”"))


def test_eight_runs_fit_a_laptop_and_a_phone(opened, scripted, first):
    page = opened(scripted.page, f"#episode={first}")
    colours = page.eval_on_selector_all(".walk h3", "names => names.map(name => name.style.color)")
    assert len(set(colours)) == page.locator("#map .route").count() == len(table_of(page, "#scores")) == 8
    assert all(page.locator(part).bounding_box()["y"] > 0 for part in ("#search", "#next"))
    assert page.is_hidden("#scores .sideways") and not overflows(page)
    page.wait_for_selector("#scores .sideways")


def test_users_text_stays_text_in_the_page_and_in_all_that_it_saves(opened, scripted):
    path_id = scripted.records[1]["path_id"]
    page = opened(scripted.page, f"#search={path_id}_")
    assert HOSTILE_NAME in page.inner_text("h1") and [row[1] for row in table_of(page, "#list")] == HOSTILE
    for number, text in enumerate(HOSTILE):
        page.click(f"#row-{number}")
        assert page.inner_text("#instruction") == text
    # A font loads only once text that needs it has been laid out.
    assert page.locator("#instruction").bounding_box()
    assert page.evaluate("document.fonts.ready.then(fonts => [...fonts].map(font => font.status))") == ["loaded"]
    assert "has no prediction" in page.locator(".walk").last.inner_text()

    inert = [HOSTILE[0], f"'{HOSTILE[1]}", *HOSTILE[2:]]
    head, *rows = csv_rows(saved(page, "#save-list", "CSV"))
    assert f"'{HOSTILE_NAME}" in head and [row[2] for row in rows] == inert
    assert [row[3] for row in csv_rows((scripted.folder / "episodes.csv").read_bytes())[5:9]] == inert
    source = saved(page, "#save-list", "LaTeX").decode()
    assert all(f" & {latex(text)} & " in source for text in HOSTILE) and r"\input" not in source
    page.click("#row-0")
    assert HOSTILE[0] in "".join(ElementTree.fromstring(saved(page, "#save-route", "SVG")).itertext())


def test_the_selected_episodes_routes_are_saved_whole_with_a_legend(page, first):
    figure = ElementTree.fromstring(saved(page, "#save-route", "SVG"))
    text = " ".join(figure.itertext())
    assert all(
        part in text for part in ("red sofa", "wanderer.json: failure", "start", "goal", "reference path", first)
    )
    assert figure.findall(".//*[@class='route']")[1].get("d").count("L") == 5
    picture = Image.open(io.BytesIO(saved(page, "#save-route", "PNG"))).convert("RGB")
    assert picture.width > 1000 and (np.asarray(picture) == (0xD9, 0x5F, 0x02)).all(2).sum() > 1000


def test_a_bare_file_on_a_test_split_has_routes_and_no_scores(scripted, first, cli, opened, tmp_path):
    file = tmp_path / "submission.json"
    file.write_text(json.dumps([{"instr_id": first, "trajectory": [[v, 0, 0] for v in scripted.records[0]["path"]]}]))
    assert cli("report", file, "--split", "test", "--data", scripted.folder, "--out", tmp_path / "r.html")[0] == 0
    page = opened(tmp_path / "r.html", "#step=99")
    assert page.is_visible("#unscored") and not page.locator("#scores, #differences, #sdb, .options").count()
    assert page.locator("#show option").all_inner_texts() == ["all episodes"]
    assert page.get_attribute(".walk", "data-viewpoint") == scripted.records[0]["path"][-1]
    assert "goal" not in page.inner_text("#columns") and "Matterport3D" not in page.inner_text("body")
