"""One headless Chromium, and a page on eight hand-made predictions files that needs no training and no pictures."""

import json
import shutil
from typing import NamedTuple

import pytest

from habitat_sdb.cli.main import main
from habitat_sdb.common.files import write_json
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import open_data
from habitat_sdb.policies.runtime.decisions import Decision
from tests.reports.scripted import HOSTILE, HOSTILE_NAME, PATHS

LAPTOP = {"width": 1366, "height": 680}


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        options = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=options)


@pytest.fixture(scope="package")
def _tab(browser):
    tab = browser.new_page()
    problems = []
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    tab.on("request", lambda r: r.url.startswith("data:") or r.is_navigation_request() or problems.append(r.url))
    return tab, problems


@pytest.fixture
def opened(_tab):
    """Opens a page afresh. Afterwards, it must have asked for nothing else and complained of nothing."""
    tab, problems = _tab
    problems.clear()
    tab.set_viewport_size(LAPTOP)

    def open_page(path, address=""):
        tab.goto("about:blank")
        tab.goto(path.as_uri() + address)
        return tab

    yield open_page
    assert not problems


class Scripted(NamedTuple):
    page: object
    folder: object
    records: list
    house: object  # the first path's
    path: list[int]  # the first path


@pytest.fixture(scope="package")
def scripted(tmp_path_factory, own_cache):
    """`oracle` walks every path. `wanderer` stays at the start of every third, and has a trace of the first episode.

    There it takes the first hop, turns back though its anchor would go on, and is stopped by the step limit, at which
    it takes the first hop again. The other six files hold only that episode.
    """
    folder = tmp_path_factory.mktemp("scripted")
    demo = open_data(DataConfig(), "demo")
    records = json.loads(demo.annotations("demo", "val_unseen").read_text())
    records = [record for record in records if len(record["path"]) > 3][::2][:PATHS]
    for record in records:
        record["instructions"] = [f"Walk past the {thing} and stop." for thing in ("red sofa", "bed", "desk", "stove")]
    records[1]["instructions"] = HOSTILE
    write_json(folder / "datasets" / "r2r" / "R2R_val_unseen.json", records)
    write_json(folder / "datasets" / "r2r" / "R2R_test.json", [records[0] | {"path": records[0]["path"][:1]}])
    (folder / "connectivity").symlink_to(demo.roots[0] / "connectivity")

    house = demo.house(records[0]["scan"])
    path = [house.index[viewpoint] for viewpoint in records[0]["path"]]
    start, second, third = path[:3]
    unlikely = {viewpoint: 0.004 for viewpoint in range(len(house)) if viewpoint not in path[:3]}
    sdb = {"hypothesis_weights": [0.3, 0.5, 0.2], "cues": [[1, -0.5, 1], [0.9, -0.2, 0.8], [0.7, -0.9, 0.6]]}
    sdb["chosen_hypothesis"] = 1
    steps = [
        Decision([second], {second: 0.9, **unlikely}, 0.001, hypothesis_moves=[second] * 3, **sdb),
        Decision([start], {start: 0.6, third: 0.39}, 0.01, hypothesis_moves=[third, start, -1], **sdb),
        Decision([second], {third: 0.975}, 0.025, hypothesis_moves=[third] * 3, **sdb),
    ]
    first = f"{records[0]['path_id']}_0"
    oracle = {f"{record['path_id']}_{n}": record["path"] for record in records for n in range(4)}
    wanderer = {key: walk[:1] if index // 4 % 3 == 2 else walk for index, (key, walk) in enumerate(oracle.items())}
    wanderer[first] = [house.viewpoints[viewpoint] for viewpoint in (start, second, start, second)]
    write_json(folder / "traces" / "wanderer.json", {first: steps})
    others = [HOSTILE_NAME, *(f"_other{number}.json" for number in range(5))]
    files = {"oracle.json": oracle, "wanderer.json": wanderer} | {name: {first: oracle[first]} for name in others}
    for name, walks in files.items():
        nested = [{"instr_id": key, "trajectory": [[viewpoint] for viewpoint in walk]} for key, walk in walks.items()]
        write_json(folder / "predictions" / name, nested)

    page = folder / "report.html"
    sources = [str(folder / "predictions" / name) for name in files]
    options = ["--data", folder, "--out", page, "--figures", folder, "--episode", f"{records[1]['path_id']}_2"]
    assert main(["report", *sources, *map(str, options)]) == 0
    return Scripted(page, folder, records, house, path)
