"""The federated methods, each as a plan for a policy's tensors."""

from typing import NamedTuple

from habitat_sdb.common.errors import UserError
from habitat_sdb.policies.base import Trainable
from habitat_sdb.runs.clients import Weights


class Plan(NamedTuple):
    private: frozenset[str]  # tensors that stay in the house; all others are sent and averaged
    selectable: dict[str, list[str]]  # groups that are fused if alpha chooses them
    always_fused: dict[str, list[str]]
    keeps_own_model: bool
    frozen: frozenset[str] = frozenset()  # the same everywhere, so neither sent nor kept

    def sent(self, weights: Weights) -> Weights:
        return {
            name: tensor for name, tensor in weights.items() if name not in self.private and name not in self.frozen
        }


def plan_for(method: str, policy: Trainable) -> Plan:
    name_of = {parameter: name for name, parameter in policy.named_parameters()}
    roles = policy.federated_roles()
    groups = {group: [name_of[p] for p in parameters] for group, parameters in policy.parameter_groups().items()}
    if sorted(name for names in groups.values() for name in names) != sorted(name_of.values()):
        raise UserError("The policy's parameter_groups must hold each of its parameters exactly once.")
    if unknown := set(roles) - set(groups):
        raise UserError(f"The policy's federated_roles names {min(unknown)}, which is not one of its parameter_groups.")
    frozen = frozenset(name for name, p in policy.named_parameters(remove_duplicate=False) if not p.requires_grad)

    def with_role(*wanted: str) -> dict[str, list[str]]:
        trained = {group: [name for name in names if name not in frozen] for group, names in groups.items()}
        return {group: names for group, names in trained.items() if names and roles.get(group, "selectable") in wanted}

    private = frozenset(name for names in with_role("local").values() for name in names)
    return {
        "pfednavi": Plan(private, with_role("selectable"), with_role("fused"), True),
        "pfednavi_all_layers": Plan(private, {}, with_role("shared", "fused", "selectable"), True),
        "fedvln": Plan(frozenset(), {}, {}, False),
        "fedvln_finetune": Plan(frozenset(), {}, {}, False),
        "alone": Plan(frozenset(policy.state_dict()), {}, {}, True),
    }[method]._replace(frozen=frozen)
