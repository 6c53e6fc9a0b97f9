"""The README's and the docs' examples, in order, with short runs. A block marked `skip` says nothing to this test."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = [
    "train.iterations=2",
    "train.batch_size=2",
    "policy.max_steps=2",
    "eval.episodes=20",
    "federated.rounds=1",
    "federated.local_epochs=0.02",
]
ADDED = {
    "adapt": ["train.iterations=2"],
    "demo": SHORT,
    "train": SHORT,
    "study": [*SHORT, "--seeds=1"],
    "video": ["--size=320x180", "--fps=1"],
}


def blocks(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, workplace, cli, monkeypatch):
    monkeypatch.chdir(workplace)
    monkeypatch.syspath_prepend(workplace)
    if not (workplace / "runs" / "demo").exists():
        assert cli("demo", *SHORT)[0] == 0
    for language, text in blocks(page):
        if named := re.match(r"# (\w+\.(py|yaml))", text):
            (workplace / named[1]).write_text(text)
        elif language == "python":
            (workplace / "example.py").write_text(text)
            subprocess.run([sys.executable, "example.py"], check=True)
        for words in filter(
            None,
            (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines() if language == "sh"),
        ):
            if words[0] == "habitat-sdb":
                status, _, err = cli(*words[1:], *ADDED.get(words[1], ()))
                assert status == 0, (words, err)
            else:
                more = SHORT if "train" in words or "habitat_sdb.run" in words else []
                subprocess.run([Path(sys.executable).with_name(words[0]), *words[1:], *more], check=True)


def test_the_plug_in_page_shows_the_example_files():
    page = (ROOT / "docs" / "plugins.md").read_text()
    assert all((ROOT / "examples" / name).read_text() in page for name in ("my_plugin.py", "mine.yaml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_page_names_only_files_and_functions_that_exist():
    sources = {path.as_posix(): path.read_text() for path in (ROOT / "habitat_sdb").rglob("*.py")}
    words = set(re.findall(r"\w+", " ".join(sources.values())))
    for name in re.findall(r"`([\w./]+)`", (ROOT / "docs" / "architecture.md").read_text()):
        if name.endswith(".py"):
            assert any(path.endswith(f"/{name}") for path in sources), name
        else:
            assert set(re.findall(r"\w+", name)) <= words, name
