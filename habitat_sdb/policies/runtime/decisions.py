"""What a policy weighed and did at a step, in plain values, for videos and reports. Shapes: B episodes, A actions."""

from collections.abc import Mapping, Sequence

import msgspec
from torch import Tensor

from habitat_sdb.policies.base import HYPOTHESIS_CHOICE, HYPOTHESIS_CUES, HYPOTHESIS_LOGITS, HYPOTHESIS_WEIGHTS


class Decision(msgspec.Struct, omit_defaults=True, gc=False):
    """One step of one episode: the route that was taken, and how likely each action was."""

    route: list[int]  # the viewpoints walked through; empty for a plain stop
    probabilities: dict[int, float] = {}  # by the viewpoint that an action leads to
    stop_probability: float | None = None
    hypothesis_weights: list[float] = []
    cues: list[list[float]] = []  # for each hypothesis; empty where adaptive K weighed none
    thought: str | None = None
    # The viewpoint that each hypothesis would choose, -1 for stop. It is empty where they were not all tried.
    hypothesis_moves: list[int] = []
    chosen_hypothesis: int | None = None  # the slot that was acted on, or None for a blend


def decisions_of(
    probability_BA: Tensor,
    action_viewpoint_BA: Tensor,
    extras: Mapping[str, Tensor],
    route_BW: Tensor,
    thoughts: Sequence[str | None] = (),
) -> list[Decision]:
    """Returns a `Decision` for each row of the tensors."""

    def listed(values: Tensor | None) -> list:
        return [[] for _ in route_BW] if values is None else values.double().round(decimals=4).tolist()

    choice_BK = extras.get(HYPOTHESIS_CHOICE)
    rows = zip(
        route_BW.tolist(),
        action_viewpoint_BA.tolist(),
        listed(probability_BA),
        listed(extras.get(HYPOTHESIS_WEIGHTS)),
        listed(extras.get(HYPOTHESIS_CUES)),
        thoughts or [None] * len(route_BW),
        _hypothesis_moves(extras.get(HYPOTHESIS_LOGITS), action_viewpoint_BA),
        [None] * len(route_BW) if choice_BK is None else choice_BK.argmax(1).tolist(),
        strict=True,
    )
    return [
        Decision(
            [viewpoint for viewpoint in route if viewpoint >= 0],
            {viewpoint: p for viewpoint, p in zip(viewpoints, probabilities, strict=True) if viewpoint >= 0},
            probabilities[0],
            weights,
            cues if any(map(any, cues)) else [],
            thought,
            moves,
            chosen,
        )
        for route, viewpoints, probabilities, weights, cues, thought, moves, chosen in rows
    ]


def _hypothesis_moves(logits_BKA: Tensor | None, action_viewpoint_BA: Tensor) -> list[list[int]]:
    if logits_BKA is None:
        return [[] for _ in action_viewpoint_BA]
    best_BK, action_BK = logits_BKA.max(2)
    rows = zip(action_viewpoint_BA.gather(1, action_BK).tolist(), best_BK.isfinite().all(1).tolist(), strict=True)
    return [moves if all_tried else [] for moves, all_tried in rows]
