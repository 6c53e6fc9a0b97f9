import dataclasses
from dataclasses import dataclass

import numpy as np
import pytest

import habitat_sdb as sdb
from habitat_sdb.configs.loading import to_settings
from habitat_sdb.configs.policies import POLICY_FACTORIES, POLICY_SCHEMAS
from habitat_sdb.policies.envdrop.config import EnvDropConfig
from tests.small_runs import BRIEF


def switches(experiment, *settings):
    return {name for name, on in to_settings(sdb.load_config(experiment, settings))["paper"].items() if on}


def test_the_papers_protocol_turns_on_only_the_switches_of_that_policy_and_method():
    envdrop = {"soon_as_published", "pool_over_padding", "mask_visited_on_test", "shortest_route_teacher"}
    assert switches("fedvln_r2r") == set()
    assert switches("goat_r2r", "protocol=paper") == {"soon_as_published", "spl_by_described_path"}
    assert switches("pfednavi_rxr", "protocol=paper") == {*envdrop, "shared_optimiser"}
    assert switches("fedvln_r2r", "protocol=paper") == {*envdrop, "count_turns", "shared_optimiser"}
    with pytest.raises(sdb.UserError, match="protocol=paper"):
        sdb.load_config("demo", {"paper.count_turns": True})


def test_a_run_records_its_switches_and_an_evaluation_follows_its_own_protocol(tmp_path, small_data):
    settings = [*BRIEF, "policy=envdrop", "protocol=paper"]
    run = sdb.train("demo", settings, out=tmp_path / "run", data=small_data)
    assert sdb.load_config(run.path / "config.yaml").paper.shortest_route_teacher
    assert not sdb.load_config(run.path / "config.yaml", ["protocol=corrected"]).paper.shortest_route_teacher
    longer = {"policy.max_steps": 12}
    masked = sdb.evaluate(run, longer, split="test")
    assert all(len(set(row["trajectory"])) == len(row["trajectory"]) for row in masked.episodes)
    free = sdb.evaluate(run, longer | {"protocol": "corrected"}, split="test")
    assert any(len(set(row["trajectory"])) < len(row["trajectory"]) for row in free.episodes)
    assert free.details["changes"] == {"protocol": "corrected", "policy.max_steps": 12}


def test_a_config_is_frozen_and_its_changed_copies_are_checked():
    config = sdb.load_config("demo")
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"train\.lr"):
        config.train.lr = 1.0
    assert config.with_changes({"train.lr": 1.0}).train.lr == 1.0 != config.train.lr
    with pytest.raises(sdb.UserError, match=r"train\.lr must be"):
        config.with_changes({"train.lr": -1.0})


def test_dict_overrides_mean_what_the_command_line_does(tmp_path):
    words = ["policy=envdrop", "train.lr=1e-5", "seed=3", "train.init='/a b/é: 1'", "sdb.cues=[alignment]"]
    values = {"policy": "envdrop", "train": {"lr": 1e-5, "init": tmp_path.joinpath("/a b/é: 1")}, "seed": np.int64(3)}
    assert sdb.load_config("demo", values | {"sdb.cues": ("alignment",)}) == sdb.load_config("demo", words)
    for wrong, message in (("seed=3", "dict or a list"), ({"seed": object()}, "seed must be"), ({"sed": 1}, "seed")):
        with pytest.raises(sdb.UserError, match=message):
            sdb.load_config("demo", wrong)


def test_a_users_policy_has_the_hooks_of_a_built_in_one(tmp_path, small_data, request):
    steps = []

    class Counting(sdb.NavigationTask):
        def before_step(self, model, step):
            steps.append(step)

    @dataclass
    class OwnConfig(EnvDropConfig):
        trainers = EnvDropConfig.trainers | {"counted": sdb.Trainer(Counting)}
        name: str = "own"

        def validate(self, config):
            if config.seed == 13:
                raise sdb.UserError("Not that seed.")

    sdb.register_policy(OwnConfig, POLICY_FACTORIES["envdrop"])
    request.addfinalizer(lambda: POLICY_SCHEMAS.pop("own"))
    settings = [*BRIEF, "policy=own", "policy.tokenizer=demo", "policy.width=8", "trainer=counted"]
    sdb.train("demo", settings, out=tmp_path, data=small_data)
    assert steps == [0, 1]
    with pytest.raises(sdb.UserError, match="Not that seed"):
        sdb.load_config("demo", [*settings, "seed=13"])
    with pytest.raises(sdb.UserError, match="needs policy=own"):
        sdb.load_config("demo", ["trainer=counted"])
