import importlib
import json
import sys

import numpy as np

from habitat_sdb.agents.identity import identify

SOURCE = """
class Agent:
    def __init__(self, **options):
        self.plan = options.get("plan")
        self.settings = options.get("settings", {})

    def act(self, observations):
        return HOPS + 1
"""


def in_a_notebook(hops=1, **options):
    cell = {"__name__": "a_notebook", "HOPS": hops}
    exec(SOURCE, cell)
    return identify(cell["Agent"](**options), None)


def test_whatever_decides_an_agents_behaviour_tells_it_apart():
    changed = np.zeros(2000)
    changed[900] = 1
    variants = [{}, {"hops": 3}, {"plan": [1, 0]}, {"plan": [1, 1, 0]}]
    variants += [{"settings": {"weights": array}} for array in (np.zeros(2000), changed)]
    variants += [{"settings": {"prompt_key": version}} for version in ("v1", "v2")]
    assert len({json.dumps(in_a_notebook(**variant)) for variant in variants}) == len(variants)
    assert all(in_a_notebook(**variant) == in_a_notebook(**variant) for variant in variants)


def test_credentials_are_not_recorded_and_may_be_renewed():
    settings = {"url": "http://me:hunter2@localhost/v1", "openai_key": "hunter2", "api_key": "hunter2", "model": "m"}
    identity = in_a_notebook(settings=settings)
    assert "hunter2" not in json.dumps(identity) and identity["settings"]["model"] == "m"
    assert in_a_notebook(settings=settings | {"api_key": "renewed"}) == identity


def test_code_that_was_edited_after_its_import_is_not_taken_for_the_new_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_agent.py").write_text(SOURCE)
    module = importlib.import_module("edited_agent")
    (tmp_path / "edited_agent.py").write_text(SOURCE.replace("+ 1", "+ 333"))
    stale = identify(module.Agent(), None)
    assert identify(importlib.reload(module).Agent(), None) != stale
    del sys.modules["edited_agent"]
