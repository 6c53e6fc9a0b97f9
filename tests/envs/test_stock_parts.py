"""Habitat's own cameras, measures, helpers and episode fields on our task."""

import copy
import math
import random
from importlib.util import find_spec

import habitat
import numpy as np
import pytest
from habitat.config import default_structured_configs as stock
from habitat.gym import make_gym_from_config
from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower
from habitat.utils.visualizations import maps
from habitat.utils.visualizations.utils import observations_to_image

from habitat_sdb import UserError, habitat_config
from habitat_sdb.data.predictions import Predictions
from habitat_sdb.envs.habitat.poses import heading_rotation
from habitat_sdb.envs.metrics import score_predictions
from habitat_sdb.envs.observation import read_text

AT_3_M = {
    "habitat.task.measurements.spl.type": "SPL",
    "habitat.task.measurements.success": {"type": "Success", "success_distance": 3.0},
    "habitat.task.features_on_demand": True,
}


@pytest.fixture(scope="module")
def demo_config():
    return habitat_config("demo", {"eval.episodes": 12})


@pytest.fixture
def configured(demo_config):
    """Changes the config as Habitat's tutorials do."""

    def change(cameras=(), sensors=(), measures=(), actions=(), split=None):
        config = copy.deepcopy(demo_config)
        with habitat.config.read_write(config):
            config.habitat.simulator.agents.main_agent.sim_sensors.update(cameras)
            config.habitat.task.lab_sensors.update(sensors)
            config.habitat.task.measurements.update(measures)
            config.habitat.task.actions.update(actions)
            config.habitat.dataset.split = split or config.habitat.dataset.split
        return config

    return change


def test_stock_measures_at_3_m_equal_our_scores_on_real_episodes(real_root):
    env = habitat.Env(habitat_config("duet_r2r", AT_3_M | {"data.roots": [str(real_root)], "eval.episodes": 100}))
    follower = ShortestPathFollower(env.sim, 0, return_one_hot=False)
    rng = random.Random(0)
    trajectories = {}
    theirs = {}
    for _ in env.episodes:
        observations = env.reset()
        episode = env.current_episode
        while not env.episode_over:
            best = follower.get_next_action(episode.goals[0].position)
            other = rng.choice(observations["candidates"]).action
            observations = env.step(rng.choices([best, other, 0], [7, 2, 1])[0])
        trajectories[episode.episode_id] = env.sim.trajectory
        theirs[episode.episode_id] = [env.get_metrics()[key] for key in ("distance_to_goal", "success", "spl")]
    assert type(env.task.measurements.measures["spl"]).__module__ == "habitat.tasks.nav.nav"
    ours = score_predictions(env.sim.houses.data, [e.graph for e in env.episodes], Predictions(trajectories))
    assert 20 < sum(row["sr"] for row in ours.values()) < 80
    for instr_id, row in ours.items():
        assert theirs[instr_id] == pytest.approx([row["ne"], row["sr"], row["spl"]], abs=1e-9)


def test_cameras_have_their_own_size_and_agree_with_the_panorama(configured):
    cameras = {
        "rgb_sensor": stock.HabitatSimRGBSensorConfig(width=32, height=32, hfov=60, orientation=[math.pi / 6, 0, 0]),
        "depth_sensor": stock.HabitatSimDepthSensorConfig(width=32, height=32, hfov=60, max_depth=3),
        "wide": {"type": "HabitatSimRGBSensor", "uuid": "wide", "width": 50, "height": 20},
    }
    env = habitat.Env(configured(cameras, {"metres": {"type": "PanoramaDepthSensor"}}))
    seen = env.reset()
    assert env.observation_space.contains(seen) and seen["wide"].shape == (20, 50, 3)
    errors = np.abs(seen["panorama"].astype(int) - seen["rgb"]).mean((1, 2, 3))
    assert errors.argmin() == seen["view"] + 12 and errors.min() < 8
    np.testing.assert_allclose(seen["depth"], seen["metres"][seen["view"]].clip(0, 3) / 3, atol=1e-3)

    moved = env.step(1)
    there = env.sim.get_agent_state()
    start = env.current_episode.start_position
    assert (
        env.sim.get_observations_at(start, heading_rotation(seen["view"] * math.pi / 6))["wide"] == seen["wide"]
    ).all()
    assert (env.sim.get_agent_state().position == there.position).all() and (env.render() == moved["rgb"]).all()


@pytest.mark.skipif(find_spec("habitat_sim") is None, reason="needs habitat-sim")
def test_a_moved_and_turned_camera_sees_what_habitat_sims_does(configured):
    import habitat_sim
    import magnum

    offset = [0.2, -0.3, 0.1]
    orientation = [-0.3, 0.8, 0.2]
    position = np.add(offset, [0, 1.25, 0]).tolist()
    depth = stock.HabitatSimDepthSensorConfig(
        width=96, height=64, hfov=80, normalize_depth=False, position=position, orientation=orientation
    )
    env = habitat.Env(configured({"depth_sensor": depth}))
    ours = env.reset()["depth"][..., 0]
    spec = habitat_sim.CameraSensorSpec()
    spec.uuid = "depth"
    spec.sensor_type = habitat_sim.SensorType.DEPTH
    spec.resolution = [64, 96]
    spec.hfov = 80
    spec.position = magnum.Vector3(offset)
    spec.orientation = magnum.Vector3(orientation)
    scene = habitat_sim.SimulatorConfiguration()
    scene.scene_id = str(env.sim.houses.data.scene("demo", env.current_episode.scene_id))
    scene.gpu_device_id = -1
    agent = habitat_sim.AgentConfiguration(sensor_specifications=[spec])
    with habitat_sim.Simulator(habitat_sim.Configuration(scene, [agent])) as sim:
        state = env.sim.get_agent_state()
        sim.get_agent(0).set_state(habitat_sim.AgentState(state.position, state.rotation))
        theirs = sim.get_sensor_observations()["depth"]
    assert theirs.std() > 0.2 and np.quantile(np.abs(ours - theirs.clip(0, 10)), 0.95) < 0.01


def test_the_map_the_collisions_and_the_drawing_helpers(configured):
    measures = {"top_down_map": {"type": "TopDownMap", "map_resolution": 256}, "c": {"type": "Collisions"}}
    env = make_gym_from_config(configured({"eye": stock.HabitatSimRGBSensorConfig(width=64, height=48)}, (), measures))
    env.reset()
    sim = env.unwrapped.habitat_env.sim
    goal = env.current_episode(all_info=True).goals[0].position
    infos = []
    for action in (16, 1, 1):
        seen, _, _, info = env.step(action)
        infos.append(copy.deepcopy(info))
    assert [tuple(own["collisions"].values()) for own in infos] == [(1, True), (1, False), (1, False)]

    drawn = infos[0]["top_down_map"]["map"]
    row, column = maps.to_grid(goal[2], goal[0], drawn.shape, sim=sim)
    assert maps.MAP_TARGET_POINT_INDICATOR in drawn[row - 4 : row + 5, column - 4 : column + 5]
    x, _, z = sim.get_agent_state().position
    assert maps.from_grid(*info["top_down_map"]["agent_map_coord"][0], drawn.shape, sim=sim) == pytest.approx(
        (z, x), abs=0.1
    )
    assert all(drawn[maps.to_grid(-north, east, drawn.shape, sim=sim)] for east, north, _ in sim.house.position_N3)
    assert drawn[0, 0] == maps.MAP_INVALID_POINT

    frame = env.render("rgb_array")
    assert (frame == observations_to_image(seen, info)).all() and frame.shape[1] > 64
    assert (frame[:, :64] == seen["rgb"]).all()
    other_task = {"rgb": seen["rgb"], "depth": np.ones((48, 64, 1), np.float32)}
    assert observations_to_image(other_task, {}).shape == (48, 128, 3)


def test_episodes_have_habitats_fields_and_changes_to_them_count(configured):
    env = habitat.Env(configured(sensors={"text": {"type": "InstructionSensor"}, "gps": {"type": "GPSSensor"}}))
    seen = env.reset()
    episode = env.current_episode
    sim = env.sim
    path = np.array(episode.reference_path)
    assert seen["instruction"]["text"] == episode.instruction.instruction_text == episode.graph.instruction
    assert (path[[0, -1]] == [episode.start_position, episode.goals[0].position]).all()
    assert sim.geodesic_distance(path[0], path[-1]) == pytest.approx(
        np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    )
    assert sim.geodesic_distance(path[0], [path[-1], path[0]]) == 0
    assert sim.is_navigable(sim.sample_navigable_point()) and not sim.is_navigable(path[0] + 0.3)
    assert np.linalg.norm(env.step(1)["gps"]) == pytest.approx(seen["candidates"][0].distance, abs=0.01)

    episode.start_position = path[1].tolist()
    episode.start_rotation = heading_rotation(math.pi / 2)
    episode.instruction.instruction_text = "Wait."
    env.current_episode = episode
    seen = env.reset()
    assert (seen["viewpoint"], seen["view"], read_text(seen["instruction"])) == (episode.graph.path[1], 15, "Wait.")
    follower = ShortestPathFollower(sim, 0, return_one_hot=False)
    while not env.episode_over:
        env.step(follower.get_next_action(episode.goals[0].position))
    assert env.get_metrics()["spl"] == pytest.approx(1) and env.get_metrics()["ne"] == 0

    episode.start_position = (path[1] + 0.3).tolist()
    env.current_episode = episode
    with pytest.raises(UserError, match=r"start_position .* is not a viewpoint"):
        env.reset()


def test_the_other_stock_sensors_and_measures_follow_the_agent(configured):
    sensors = ("CompassSensor", "HeadingSensor", "ImageGoalSensor", "PointGoalSensor", "PointGoalWithGPSCompassSensor")
    env = habitat.Env(
        configured(
            {"eye": stock.HabitatSimRGBSensorConfig(width=16, height=16)},
            {kind: {"type": kind} for kind in sensors},
            {kind: {"type": kind} for kind in ("SoftSPL", "DistanceToGoalReward")},
        )
    )
    first = env.reset()
    seen = env.step(ShortestPathFollower(env.sim, 0, False).get_next_action(env.current_episode.goals[0].position))
    metrics = env.get_metrics()
    assert env.observation_space.contains(seen) and seen["imagegoal"].std() > 0
    assert first["pointgoal"][0] == pytest.approx(first["pointgoal_with_gps_compass"][0])
    assert np.exp(-1j * seen["heading"][0]) == pytest.approx(np.exp(1j * seen["view"] * math.pi / 6), abs=1e-5)
    turned = env.current_episode.graph.heading - seen["view"] * math.pi / 6
    assert np.exp(1j * seen["compass"][0]) == pytest.approx(np.exp(1j * turned), abs=1e-5)
    assert metrics["distance_to_goal_reward"] == pytest.approx(metrics["progress"])
    assert metrics["soft_spl"] == pytest.approx(metrics["tl"] / (metrics["tl"] + metrics["ne"]))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"cameras": {"s": stock.HabitatSimSemanticSensorConfig()}}, "HabitatSimSemanticSensor"),
        ({"cameras": {"s": stock.HabitatSimRGBSensorConfig(noise_model="GaussianNoiseModel")}}, "s.noise_model"),
        ({"cameras": {"s": {"type": "HabitatSimRGBSensor", "widht": 5}}}, "Did you mean width"),
        ({"sensors": {"s": stock.ProximitySensorConfig()}}, "ProximitySensor"),
        ({"sensors": {"s": {"type": "PanoramaSensor", "width": 224}}}, "vision.width"),
        ({"measures": {"success": {"type": "GraphSuccess", "success_distance": 1}}}, "no setting success_distance"),
        ({"measures": {"d": stock.DistanceToGoalMeasurementConfig()}, "split": "test"}, "needs goals"),
        ({"actions": {"forward": stock.MoveForwardActionConfig()}}, "MoveForwardAction"),
    ],
)
def test_a_part_that_cannot_work_is_refused_by_name(change, named, configured):
    with pytest.raises(UserError, match=named):
        habitat.Env(configured(**change))


def test_a_call_that_cannot_work_is_refused_by_name(demo_config):
    env = habitat.Env(demo_config)
    env.reset()
    with pytest.raises(ValueError, match="not 'move_forward'"):
        env.step("move_forward")
    with pytest.raises(UserError, match="set_agent_state cannot work"):
        env.sim.set_agent_state([0, 0, 0], [0, 0, 0, 1])
    with pytest.raises(UserError, match=r"pathfinder\.find_path cannot work"):
        env.sim.pathfinder.find_path(None)
