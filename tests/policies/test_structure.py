"""The rules that keep a policy in its own folder, and its stored names fixed."""

import ast
import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import habitat_sdb
from habitat_sdb.policies.layers.stored_names import stored_as

PACKAGE = Path(habitat_sdb.__file__).parent
NAMES = {"duet": "duet", "envdrop": "envdrop", "goat": "goat", "navgpt": "navgpt2"}
# These folders build on another policy's parts, so they may import them. They still may not test for it.
BUILDS_ON = {"goat": "duet", "navgpt": "duet", "speaker": "envdrop"}


def special_cases(source, folder=None):
    """The lines that import another policy's folder, or compare anything with another policy's name."""
    others = {name for own, name in NAMES.items() if own != folder}
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            imported = set(re.findall(r"policies\.(\w+)", " ".join(modules))) & NAMES.keys()
            if imported - {folder, BUILDS_ON.get(folder)}:
                lines.append(node.lineno)
        elif isinstance(node, ast.Compare | ast.MatchValue):
            constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            if constants & others:
                lines.append(node.lineno)
    return lines


def test_no_file_outside_a_policys_folder_tests_for_that_policy():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        top, *below = path.relative_to(PACKAGE).parts
        source = path.read_text("utf-8")
        if re.search("|".join(NAMES), source):
            found[path.relative_to(PACKAGE)] = special_cases(source, below[0] if top == "policies" else None)
    assert found and not {path: lines for path, lines in found.items() if lines}


@pytest.mark.parametrize(
    "source",
    [
        "from habitat_sdb.policies.goat.policy import Goat",
        "from habitat_sdb.policies import envdrop",
        "import habitat_sdb.policies.navgpt.config",
        "if family == 'goat': pass",
        "config.policy.name in ('envdrop', 'mine')",
        "match name:\n case 'navgpt2': pass",
    ],
)
def test_the_check_finds_a_special_case(source):
    assert special_cases(source, "duet")


def test_a_renamed_attribute_keeps_its_stored_key():
    @stored_as(cross_attention="reading", prior="shares")
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.cross_attention = nn.Linear(2, 2, bias=False)
            self.prior = nn.Parameter(torch.ones(2))

        def forward(self):
            return self.cross_attention(self.prior)

    network = copy.deepcopy(Network())
    assert list(network.state_dict()) == list(dict(network.named_parameters())) == ["shares", "reading.weight"]
    network.load_state_dict({"shares": torch.tensor([1.0, 2.0]), "reading.weight": torch.eye(2)})
    assert network().tolist() == [1, 2]
