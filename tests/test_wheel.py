"""The built wheel, installed outside the checkout. Only its dependencies are borrowed from this environment."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.small_runs import BRIEF

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_trains(tmp_path, small_data):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = (path for path in (ROOT / "habitat_sdb").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert {path.relative_to(ROOT).as_posix() for path in files} <= set(zipfile.ZipFile(wheel).namelist())

    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True)

    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import habitat_sdb; print(habitat_sdb.__file__)").stdout.startswith(str(packages))
    trained = run(python.with_name("habitat-sdb"), "train", "demo", *BRIEF, "train.video=false", "--data", small_data)
    assert "runs/demo after 2 iterations" in trained.stdout
