"""The path that a GPU takes, run on the CPU: static shapes, one-pass learning and compiled graphs."""

import pytest
import torch

from habitat_sdb.common.shapes import static_shapes
from habitat_sdb.configs.loading import load_config
from habitat_sdb.data.benchmarks.splits import read_episodes
from habitat_sdb.policies.layers.dropout import Dropout, dropout_off
from habitat_sdb.policies.model import build_model
from habitat_sdb.policies.runtime import compiler, navigator
from habitat_sdb.policies.runtime.compiler import Compiler
from habitat_sdb.trainers import replay, rollout
from habitat_sdb.trainers.device_check import check_training_step
from habitat_sdb.trainers.evaluation import evaluate
from habitat_sdb.trainers.learner import Learner
from habitat_sdb.trainers.prediction import predict
from tests.helpers import CPU, FEATURES, make_env, random_episodes, random_house, tiny_model
from tests.trainers.test_pinned_losses import RUNS, assert_pinned, curve

ENVDROP = ["policy=envdrop", "policy.feature_dropout=0"]
MODELS = {
    "duet": ["sdb.hypotheses=0"],
    "duet_local": ["sdb.hypotheses=0", "policy.fusion=local"],
    "duet_sdb": [],
    "duet_sdb_ablated": ["sdb.expansion=noise", "sdb.selection=random"],
    "duet_sdb_confidence_grad": ["sdb.confidence_grad=true"],
    "goat_sdb": ["policy=goat"],
    "envdrop": [*ENVDROP, "sdb.hypotheses=0", "policy.mask_visited=true"],
    "envdrop_sdb": ENVDROP,
    "duet_late": ["sdb.form=late"],
    "envdrop_late": [*ENVDROP, "sdb.form=late"],
}


@pytest.fixture
def traced(monkeypatch):
    """Graphs are captured whole, as for Inductor, and then run as they are. Lists each graph that is captured."""
    graphs = []
    monkeypatch.setattr(Compiler, "backend", staticmethod(lambda graph, inputs: graphs.append(graph) or graph.forward))
    yield graphs
    torch.compiler.reset()


def make_static(monkeypatch):
    monkeypatch.setattr(rollout, "runs_statically", lambda model, env: getattr(model.policy, "replayable", True))


def gradients(settings, env, episodes):
    model = tiny_model(*settings, "train.batch_size=3", "train.lr=0", "train.max_grad_norm=1e9")
    for weight in model.policy.parameters():
        weight.data *= 0.5
    learner = Learner(model, env)
    learner.step(episodes, 0, 0)
    found = {name: p.grad for name, p in model.policy.named_parameters() if p.grad is not None and p.grad.any()}
    return learner.take_means(), learner.decisions, found


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_one_pass_gives_the_step_by_step_gradients(name, static, env, episodes, monkeypatch):
    settings = MODELS[name] if static else [*MODELS[name], "train.sample_weight=0"]
    with monkeypatch.context() as patches:
        patches.setattr(replay, "learns_in_one_pass", lambda *arguments: False)
        means, decisions, expected = gradients(settings, env, episodes)
    if static:
        make_static(monkeypatch)
    found = gradients(settings, env, episodes)
    assert found[:2] == (pytest.approx(means, rel=1e-4), decisions)
    largest = max(gradient.abs().max() for gradient in expected.values())
    for key in found[2] | expected:
        assert abs(found[2].get(key, 0) - expected.get(key, 0)).max() <= 1e-4 * largest, key


@pytest.mark.parametrize("name", RUNS)
def test_static_shapes_give_the_pinned_losses(name, cli, tmp_path, monkeypatch):
    make_static(monkeypatch)
    assert_pinned(curve(cli, name, tmp_path), name)


@pytest.mark.parametrize("name", ["duet_ndtw", "goat_sdb_objects", "envdrop_paper", "pfednavi", "pretrain_objects"])
def test_whole_graphs_give_the_pinned_losses(name, cli, tmp_path, traced, monkeypatch):
    def run(*arguments):
        status, out, err = cli(*arguments)
        assert "Compiled and checked" in err and "eagerly" not in err
        return status, out, err

    assert_pinned(curve(run, name, tmp_path, "compile=true"), name)
    assert "Compiled and checked" in (tmp_path / "log.txt").read_text()


def test_a_pass_of_r2r_needs_few_graphs_and_none_after_warming_up(real_data, traced):
    episodes = read_episodes(real_data, "r2r", "val_seen")
    env = make_env([real_data.house(scan) for scan in sorted({episode.scan for episode in episodes})])
    sizes = ["width=8", "heads=1", "feedforward_width=8", "text_layers=0", "panorama_layers=0", "cross_layers=1"]
    settings = [*(f"policy.{size}" for size in sizes), "policy.bert=null", "sdb.rank=2", "compile=true", "train.lr=0"]
    model = build_model(load_config("duet_sdb_r2r", [*settings, "train.batch_size=8"]), FEATURES)
    learner, graphs = Learner(model, env), []
    for step in range(len(episodes) // 16 + 1):
        learner.step(episodes, 0, step)
        graphs.append(len(traced))
    assert graphs[len(graphs) // 2] == graphs[-1]
    evaluate(model, env, episodes)
    assert model.compiler.failure is None and len(traced) == len(model.compiler.checks) <= 12


@pytest.mark.parametrize("settings", [[], ["policy=goat"], [*ENVDROP, "policy.max_over_padding=true"]])
def test_refilled_batches_give_the_same_evaluation(settings, env, houses, monkeypatch):
    episodes = random_episodes(houses, 23)
    model = tiny_model(*settings, "eval.batch_size=4")
    for weight in model.policy.parameters():
        weight.data *= 0.5
    expected = predict(model, env, episodes)
    make_static(monkeypatch)
    found = predict(model, env, episodes)
    assert found.trajectories == expected.trajectories
    for name, steps in expected.traces.items():
        for ours, theirs in zip(found.traces[name], steps, strict=True):
            assert ours.route == theirs.route and ours.probabilities == pytest.approx(theirs.probabilities, abs=2e-4)


def test_a_map_that_outgrows_its_room_is_given_more(monkeypatch):
    evicting = random_house(0, size=150)
    env, episodes = make_env([evicting]), random_episodes([evicting])
    model = tiny_model("policy.max_steps=3")
    expected = predict(model, env, episodes).trajectories, gradients(["policy.max_steps=3"], env, episodes)[0]
    make_static(monkeypatch)
    assert predict(model, env, episodes).trajectories == expected[0] and model.compiler.headroom > 1
    assert gradients(["policy.max_steps=3"], env, episodes)[0] == pytest.approx(expected[1], rel=1e-4)


def test_a_graph_drops_out_at_the_modules_rate_and_can_stop_without_a_second_graph(traced):
    dropout, ones = Dropout(0.3), torch.ones(100_000)
    compiled = torch.compile(dropout, backend=Compiler.backend, fullgraph=True)
    with dropout_off(dropout):
        assert torch.equal(compiled(ones), ones)
    dropped = compiled(ones)
    assert [(dropped == 0).float().mean().item(), dropped.mean().item()] == pytest.approx([0.3, 1], abs=0.01)
    assert len(traced) == 1


def test_a_graph_that_is_compiled_again_for_the_same_shape_is_checked_again(traced, monkeypatch):
    checked = []
    check = compiler.check_against_eager
    monkeypatch.setattr(compiler, "check_against_eager", lambda *arguments: checked.append(check(*arguments)))
    found, network = Compiler(), torch.nn.LeakyReLU()
    found.enabled = True

    def apply(network, values):
        return network(values)

    with static_shapes(), torch.no_grad():
        for slope in [0.5] * 5 + [0.25] * 5:
            network.negative_slope = slope
            assert found(apply, network, -torch.ones(1)) == -slope
    assert (len(traced), len(checked), found.failure) == (2, 6, None)


class Skewed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, gradient: 1.2 * gradient)


def broken_compiler(fault):
    """Stands in for torch.compile, with one fault of a kind that a real compiler might have."""

    def compile(function, **options):
        calls = []

        def compiled(*arguments):
            result = function(*arguments)
            calls.append(None)
            if function is navigator.replay and fault in ("output", "gradient"):
                logits = result.logits_BA
                return result._replace(logits_BA=1.2 * logits if fault == "output" else Skewed.apply(logits))
            if function is rollout.move and fault == "action" and len(calls) > 4:
                return result[0], result[1]._replace(action_D=result[1].action_D + 1)
            if function is navigator.forward and fault == "crash" and len(calls) > 12:
                raise RuntimeError("out of graph memory")
            if function is navigator.replay and fault == "backward" and len(calls) > 3:
                result.logits_BA.register_hook(lambda gradient: 1 / 0)
            return result

        return compiled

    return compile


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("fault", [None, "output", "gradient", "action", "crash", "backward"])
def test_a_wrong_or_failing_graph_is_reported_once_and_changes_nothing(
    fault, precision, env, episodes, monkeypatch, capsys
):
    # A call that crashes has used up some of dropout's random numbers. A check must use none.
    dropout = 0 if fault in ("crash", "backward") else 0.1

    def train(*settings):
        model = tiny_model("train.batch_size=3", f"policy.dropout={dropout}", f"train.precision={precision}", *settings)
        learner = Learner(model, env)
        for step in range(3):
            learner.step(episodes, 0, step)
        return learner.take_means()

    make_static(monkeypatch)
    expected = train()
    monkeypatch.setattr(torch, "compile", broken_compiler(fault))
    found = train("compile=true")
    assert capsys.readouterr().err.count("goes on eagerly") == (fault is not None)
    assert found == pytest.approx(expected, rel=1e-5)


def test_compiling_is_for_long_runs_on_a_gpu_unless_asked_for():
    def enabled(wanted, device, repays):
        found = Compiler()
        found.enable(wanted, torch.device(device), repays)
        return found.enabled

    assert enabled(None, "cuda", True) and enabled(True, "cpu", False)
    assert not (enabled(None, "cuda", False) or enabled(None, "cpu", True) or enabled(False, "cuda", True))


@pytest.mark.parametrize("setting", ["policy=navgpt2", "train.runner=habitat"])
def test_compiling_what_cannot_be_compiled_is_refused(setting, cli, tmp_path):
    status, _, err = cli("train", "demo", setting, "compile=true", "--out", tmp_path)
    assert status != 0 and "compile=true needs" in err


@pytest.mark.parametrize("fault", [None, "gradient", "unnoticed"])
def test_the_doctor_checks_a_compiled_step_against_the_cpu(fault, monkeypatch):
    monkeypatch.setattr(torch, "compile", broken_compiler(fault and "gradient"))
    if fault == "unnoticed":
        monkeypatch.setattr(compiler, "check_against_eager", lambda *arguments: None)
    passed, text = check_training_step(CPU)
    assert passed == (fault is None)
    assert {None: "decisions/s", "gradient": "eagerly", "unnoticed": "grad_norm"}[fault] in text
