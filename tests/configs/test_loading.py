import re
from pathlib import Path

import pytest
import yaml

from habitat_sdb.common.errors import UserError
from habitat_sdb.configs.loading import flatten, load_config, options, to_settings
from habitat_sdb.configs.unused import non_default_settings, refuse_unused, unused_in_training


def test_paper_experiment_holds_the_papers_settings():
    config = load_config("duet_sdb_r2r")
    policy, train = config.policy, config.train
    assert (policy.width, policy.max_tokens, policy.max_steps) == (768, 200, 15)
    assert (policy.dropout, policy.feature_dropout) == (0.1, 0.4)
    assert (train.lr, train.batch_size, train.iterations, train.expert) == (1e-5, 6, 200_000, "spl")
    assert (config.sdb.hypotheses, config.sdb.rank) == (3, 32)
    assert config.vision.encoder.startswith("vit_base_patch16_224") and config.vision.houses == "matterport3d"


@pytest.mark.parametrize("experiment", options())
def test_a_runs_config_file_gives_the_same_config(experiment, tmp_path):
    config = load_config(experiment, ["seed=7"])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(to_settings(config)))
    assert load_config(tmp_path / "config.yaml") == config
    refuse_unused(unused_in_training(config), non_default_settings(config))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_beat_the_file_which_beats_its_experiment(tmp_path, encoding):
    text = "experiment: demo\r\ntrain:\r\n  lr: 3e-4\r\n  warmup: 5\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "mine.yaml", ["train.warmup=9"])
    assert (config.policy.width, config.train.lr, config.train.warmup) == (48, 3e-4, 9)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.iteratons=3", "Unknown config key train.iteratons. Did you mean train.iterations"),
        ("policy.widht=3", "policy.widht"),
        ("nonsense=3", "Unknown config key nonsense"),
        ("train.lr=fast", "train.lr"),
        ("train.lr=nan", "train.lr"),
        ("sdb.hypotheses=-1", "sdb.hypotheses must be 0 to"),
        ("sdb.cues=[luck]", "sdb.cues"),
        ("sdb.cues=alignment", "sdb.cues must be a list"),
        ("sdb=3", "sdb is a section"),
        ("policy=hamt", "policy must be one of"),
        ("policy.heads=5", "policy.heads"),
        ("device=gpu", "device must be"),
        ("plugins=[not_a_module]", "not_a_module"),
        ("iterations", "key=value"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", [override])


@pytest.mark.parametrize("experiment", options())
def test_every_setting_is_documented(experiment):
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    documented = set(re.findall(r"`([\w.]+)`", manual))
    # The sets under benchmark.mix have names of the user's own.
    keys = [re.sub(r"^benchmark\.mix\.\w+\.", "", key) for key in flatten(to_settings(load_config(experiment)))]
    assert {experiment, *keys} - documented == set()
