import msgspec
import pytest
import torch

from habitat_sdb.trainers.feedback import teacher
from tests.helpers import play, tiny_model


@pytest.mark.parametrize("route", [[23], [1000], [-1, 1]])
def test_a_jump_is_refused(env, episodes, route):
    model = tiny_model()
    model.policy.route = lambda history, *rest: (torch.tensor([route]), history)
    with pytest.raises(ValueError, match="neighbouring"):
        play(model, env, episodes[:1])


def test_scrambling_the_goals_changes_no_trajectory(env, episodes):
    model, by_scan = tiny_model(), {house.scan: house for house in env.graphs.houses}
    trajectories = play(model, env, episodes).trajectories
    assert max(map(len, trajectories)) > 3
    # Put each goal on the agent's own way, where a leak would show.
    goals = [trajectory[:2][-1] for trajectory in trajectories]
    paths = [tuple(by_scan[e.scan].shortest_route(e.path[0], goal)) for e, goal in zip(episodes, goals, strict=True)]
    scrambled = [msgspec.structs.replace(e, path=path) for e, path in zip(episodes, paths, strict=True)]
    assert play(model, env, scrambled).trajectories == trajectories


def test_the_teacher_passes_over_places_that_a_map_policy_cannot_choose_again(env, episodes):
    episode = msgspec.structs.replace(episodes[0], path=(0, 1, 2, 1, 2, 3))
    assert play(tiny_model(), env, [episode], teacher).trajectories[0][:4] == [0, 1, 2, 3]
