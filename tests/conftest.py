import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from PIL import Image

from habitat_sdb.cli.main import main
from habitat_sdb.common import disk_cache
from habitat_sdb.common.allocator import keeping_freed_memory
from habitat_sdb.configs.data import DataConfig
from habitat_sdb.data.folder import DataFolder
from habitat_sdb.trainers import validation_video
from tests.helpers import make_env, random_episodes, random_house
from tests.small_runs import BRIEF, write_data

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["HABITAT_SDB_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # The cache must be written however full this machine's disk is.
    disk_cache._DISK_LEFT_FREE = 0


@pytest.fixture(scope="session", autouse=True)
def as_fast_as_the_command():
    with keeping_freed_memory():
        yield


@pytest.fixture(scope="session")
def real_root():
    root = Path(os.environ.get("HABITAT_SDB_DATA", "data")).resolve()
    if not (root / "expected").is_dir():
        pytest.skip("needs HABITAT_SDB_DATA with the real graphs, annotations and expected values")
    return root


@pytest.fixture(scope="session")
def real_data(real_root):
    return DataFolder(DataConfig(roots=[str(real_root)]))


@pytest.fixture
def houses():
    return [random_house(0), random_house(1)]


@pytest.fixture
def env(houses):
    return make_env(houses)


@pytest.fixture
def episodes(houses):
    return random_episodes(houses)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail briefly, and gives its message."""

    def run(*arguments):
        status, out, err = cli(*arguments)
        assert status != 0 and not out and len(err.splitlines()) <= 2, (status, out, err)
        return err

    return run


@pytest.fixture(scope="session")
def small_data(tmp_path_factory, own_cache):
    return write_data(tmp_path_factory.mktemp("data"), 0)


@pytest.fixture(scope="session")
def _small_run(tmp_path_factory, small_data):
    run = tmp_path_factory.mktemp("small") / "run"
    assert main(["train", "demo", *BRIEF, "train.validate_every=1", "--data", str(small_data), "--out", str(run)]) == 0
    return run


@pytest.fixture
def small_run(_small_run, tmp_path, monkeypatch):
    """Two iterations of DUET + SDB on `small_data`, in a working folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(_small_run, tmp_path / "run")


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, own_cache):
    """The demo's DUET + SDB, trained for long enough to read and look."""
    # Trained once for all of xdist's workers, each of which then writes into a copy of its own.
    own = tmp_path_factory.getbasetemp()
    run = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "trained_once"
    settings = ["train.iterations=300", "train.sample_weight=0", "train.batch_size=32", "train.validate_every=150"]
    with FileLock(f"{run}.lock"):
        assert main(["train", "demo", *settings, "--out", str(run)]) == 0
        return shutil.copytree(run, tmp_path_factory.mktemp("trained") / "run")


@pytest.fixture(scope="session", autouse=True)
def without_validation_videos():
    """Hundreds of tests train, and each would otherwise film an episode."""
    with pytest.MonkeyPatch.context() as patch:
        frames = validation_video._frames
        patch.setattr(validation_video, "_frames", lambda *_: [Image.new("P", (1, 1))])
        yield frames


@pytest.fixture
def with_validation_videos(without_validation_videos, monkeypatch):
    monkeypatch.setattr(validation_video, "_frames", without_validation_videos)
