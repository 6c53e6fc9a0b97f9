"""The figures in the training log that show whether a policy's hypotheses are doing anything.

They cover the decisions that have a label. Shapes: D decisions, K hypotheses, A actions.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from habitat_sdb.common.tensors import pick
from habitat_sdb.envs.expert import NO_TARGET
from habitat_sdb.policies.base import HYPOTHESIS_LOGITS, HYPOTHESIS_WEIGHTS
from habitat_sdb.trainers.replay import Decisions

_COUNTED = "hypothesis_decisions"
_SHARES = ("hypothesis_distance", "hypothesis_disagreement", "chosen_hypothesis_accuracy")
_SLOT = "hypothesis_accuracy_"


@torch.no_grad()
def hypothesis_sums(decisions: Decisions, counted_D: Tensor) -> dict[str, Tensor]:
    """Returns an iteration's sums for `with_shares`, or nothing if the policy tried no hypotheses."""
    extras = decisions.output.extras
    if HYPOTHESIS_LOGITS not in extras or HYPOTHESIS_WEIGHTS not in extras:
        return {}
    logits_DKA = extras[HYPOTHESIS_LOGITS]
    target_D = decisions.labels.target_D
    probability_DKA = logits_DKA.softmax(2)
    move_DK = logits_DKA.argmax(2)
    right_DK = move_DK == target_D[:, None]
    # Half the L1 distance between two distributions is their total variation distance.
    distance_D = (probability_DKA[:, 1:] - probability_DKA[:, :1]).abs().sum(2).mean(1) / 2
    disagree_D = (move_DK != move_DK[:, :1]).any(1)
    chosen_right_D = pick(right_DK, extras[HYPOTHESIS_WEIGHTS].argmax(1))
    columns = torch.cat([torch.stack([distance_D, disagree_D, chosen_right_D], 1), right_DK], 1)
    labelled_D = counted_D & (target_D != NO_TARGET)
    sums = F.pad(columns, (1, 0), value=1).where(labelled_D[:, None], 0).sum(0)
    names = [_COUNTED, *_SHARES, *(f"{_SLOT}{slot}" for slot in range(move_DK.size(1)))]
    return dict(zip(names, sums, strict=True))


def with_shares(means: Mapping[str, float]) -> dict[str, float]:
    """Returns the log's means with the sums turned into shares of the decisions.

    The best fixed slot is picked only now, since picking one for each batch would flatter it.
    """
    sums = {name: value for name, value in means.items() if name in (_COUNTED, *_SHARES) or name.startswith(_SLOT)}
    others = {name: value for name, value in means.items() if name not in sums}
    if not sums.get(_COUNTED):
        return others
    best = max(value for name, value in sums.items() if name.startswith(_SLOT))
    shares = {name: sums[name] / sums[_COUNTED] for name in _SHARES}
    return others | shares | {"best_fixed_hypothesis_accuracy": best / sums[_COUNTED]}
