import os
import subprocess
import sys

import pytest

pytest.importorskip("flwr")


def test_importing_sets_no_variable():
    check = (
        "import os; before = dict(os.environ); import habitat_sdb.deployment.environment; assert os.environ == before"
    )
    clean = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    subprocess.run([sys.executable, "-c", check], env=clean, check=True)


def test_flowers_programs_run_with_telemetry_off(monkeypatch, tmp_path):
    from habitat_sdb.deployment.processes import ChildProcess

    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    with ChildProcess(["printenv", "FLWR_TELEMETRY_ENABLED"], tmp_path / "log") as child:
        child._process.wait(60)
    assert (tmp_path / "log").read_text() == "0\n"
