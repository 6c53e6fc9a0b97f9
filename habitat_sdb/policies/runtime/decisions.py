"""What a policy weighed and did at a step, in plain values, for videos and reports. Shapes: B episodes, A actions."""

from collections.abc import Mapping, Sequence

import msgspec
from torch import Tensor

from habitat_sdb.policies.sdb.policy import CUES, WEIGHTS


class Decision(msgspec.Struct, omit_defaults=True, gc=False):
    route: list[int]  # the viewpoints walked through; empty for a plain stop
    probabilities: dict[int, float] = {}  # by the viewpoint that an option leads to
    stop_probability: float | None = None
    hypothesis_weights: list[float] = []
    cues: list[list[float]] = []  # for each hypothesis; empty where adaptive K weighed none
    thought: str | None = None


def decisions_of(
    probability_BA: Tensor,
    action_viewpoint_BA: Tensor,
    extras: Mapping[str, Tensor],
    route_BW: Tensor,
    thoughts: Sequence[str] = (),
) -> list[Decision]:
    def listed(values: Tensor | None) -> list:
        return [[] for _ in route_BW] if values is None else values.double().round(decimals=4).tolist()

    said: Sequence[str | None] = thoughts or [None for _ in route_BW]
    columns = map(listed, (probability_BA, extras.get(WEIGHTS), extras.get(CUES)))
    return [
        Decision(
            [viewpoint for viewpoint in route if viewpoint >= 0],
            {viewpoint: share for viewpoint, share in zip(options, shares, strict=True) if viewpoint >= 0},
            shares[0],
            weights,
            cues if any(map(any, cues)) else [],
            thought,
        )
        for route, options, shares, weights, cues, thought in zip(
            route_BW.tolist(), action_viewpoint_BA.tolist(), *columns, said, strict=True
        )
    ]
