import msgspec
import pytest
import torch

from habitat_sdb.trainers.objectives import TrainingDriver
from tests.helpers import play, tiny_model


def test_a_jump_is_refused(world, episodes):
    world.reset(episodes[:1])
    with pytest.raises(ValueError, match="neighbouring"):
        world.walk(torch.tensor([0]), torch.tensor([[23]]))


def test_scrambling_the_goals_changes_no_trajectory(world, episodes):
    model, by_scan = tiny_model(), {house.scan: house for house in world.atlas.houses}
    play(model, world, episodes)
    trails = world.trails()
    assert max(map(len, trails.values())) > 3
    # Put each goal on the agent's own way, where a leak would show.
    goals = [trails[e.instr_id][:2][-1] for e in episodes]
    paths = [tuple(by_scan[e.scan].shortest_route(e.path[0], goal)) for e, goal in zip(episodes, goals, strict=True)]
    play(model, world, [msgspec.structs.replace(e, path=path) for e, path in zip(episodes, paths, strict=True)])
    assert world.trails() == trails


def test_the_teacher_passes_over_places_that_a_map_policy_cannot_choose_again(world, episodes):
    episode = msgspec.structs.replace(episodes[0], path=(0, 1, 2, 1, 2, 3))
    driver = TrainingDriver(world, 1, torch.tensor([0]))
    play(tiny_model(), world, [episode], driver)
    assert world.trails()[episode.instr_id][:4] == [0, 1, 2, 3]
