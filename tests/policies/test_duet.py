import gzip
import json
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from habitat_sdb.common.errors import UserError
from habitat_sdb.envs.expert import expert_action
from habitat_sdb.envs.state import walk
from habitat_sdb.policies.duet import graph_map
from habitat_sdb.policies.duet.checkpoint_adapter import DuetAdapter, load_bert_or_lxmert
from habitat_sdb.policies.duet.config import DuetConfig
from habitat_sdb.policies.duet.encoders import TextEncoder
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.trainers.feedback import Sample, argmax
from habitat_sdb.trainers.objectives import dagger_loss
from tests.helpers import (
    CPU,
    TEXTS,
    logits_by_episode,
    make_env,
    play,
    random_episodes,
    random_house,
    seeded,
    start,
    tiny_model,
)

REFERENCE = json.loads((Path(__file__).parents[1] / "assets" / "reference_duet.json").read_text())


def with_reference_weights(*overrides):
    model = tiny_model("sdb.hypotheses=0", *overrides)
    weights = {
        name: seeded(name, shape, 0.3) + (len(shape) == 1 and name.endswith("weight"))
        for name, shape in REFERENCE["shapes"].items()
    }
    fuses = model.config.policy.fusion == "dynamic"
    weights = {name: w for name, w in weights.items() if fuses or "sap_fuse" not in name}
    DuetAdapter().load(model.policy, weights, model.config, Path("reference"))
    return model


@pytest.mark.parametrize("fusion", REFERENCE["cases"])
def test_logits_and_trajectories_match_the_reference(fusion, env, houses):
    expected = REFERENCE["cases"][fusion]["episodes"]
    choices = play(with_reference_weights(f"policy.fusion={fusion}"), env, random_episodes(houses, 4))
    assert choices.trajectories == [episode["trail"] for episode in expected]
    for steps, episode in zip(logits_by_episode(choices, 4), expected, strict=True):
        for ours, theirs in zip(steps, episode["logits"], strict=True):
            assert {str(viewpoint): logit for viewpoint, logit in ours.items()} == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("fusion", REFERENCE["cases"])
def test_teacher_loss_and_gradient_match_the_reference(fusion, env, houses):
    settings = ["train.batch_size=4", "train.teacher_weight=0.2", "train.sample_weight=0"]
    model, expected = with_reference_weights(f"policy.fusion={fusion}", *settings), REFERENCE["cases"][fusion]
    loss = dagger_loss(model, env, random_episodes(houses, 4), torch.arange(4)).total
    loss.backward()
    assert loss.item() == pytest.approx(expected["teacher_loss"], abs=1e-4)
    gradient = model.policy.panorama.picture[0].weight.grad
    assert gradient.norm().item() == pytest.approx(expected["picture_gradient_norm"], rel=1e-3)


@pytest.mark.parametrize("rule", ["spl", "ndtw"])
def test_experts_match_the_reference(rule, env, houses):
    advice = [[] for _ in range(4)]

    class Asking(Sample):
        def __call__(self, graphs, env, step_B, action_viewpoint_BA, logits_BA):
            actions = expert_action(graphs, env, action_viewpoint_BA, rule)
            for row, options, action in zip(env.episode_B, action_viewpoint_BA, actions, strict=True):
                advice[row].append(options[action].item())
            return argmax(graphs, env, step_B, action_viewpoint_BA, logits_BA)

    play(with_reference_weights(), env, random_episodes(houses, 4), Asking(0, rule))
    assert advice == REFERENCE["experts"][rule]


@given(st.integers(0, 1000), st.lists(st.integers(0, 100), min_size=1, max_size=10))
def test_the_gmap_routes_only_through_visited_nodes(seed, choices):
    house = random_house(seed)
    env, seen = make_env([house]), nx.Graph()
    state = start(env, random_episodes([house], 1))
    gmap, visited = graph_map.empty_gmap(1, 2, 10, CPU), set()
    for choice in choices:
        observation = env.observe(state)
        here, neighbours = observation.viewpoint_B.item(), observation.candidate_viewpoint_BC[0].tolist()
        seen.add_weighted_edges_from(
            (here, n, np.linalg.norm(house.position_N3[here] - house.position_N3[n])) for n in neighbours
        )
        gmap, _ = graph_map.update_graph(gmap, observation)
        nodes = gmap.viewpoint_BM[0, 1:].tolist()
        visited.add(here)
        lengths = [[nx.dijkstra_path_length(seen.subgraph({a, b, *visited}), a, b) for b in nodes] for a in nodes]
        np.testing.assert_allclose(gmap.distance_BMM[0, 1:, 1:], lengths)
        unvisited = (gmap.step_BM[0, 1:] == 0).nonzero()[:, 0] + 1
        index = unvisited[choice % len(unvisited)]
        route, goal = graph_map.shortest_route(gmap, index[None], 10), nodes[index - 1]
        assert route[0].tolist() == nx.dijkstra_path(seen.subgraph({goal, *visited}), here, goal)[1:]
        state = walk(env.graphs, state, route)


def test_text_encoder_is_berts_first_layers():
    from transformers import BertModel

    config = DuetConfig(text_layers=2)
    tokenizer = InstructionTokenizer(config)
    ids, mask = tokenizer(TEXTS, CPU)
    ours = TextEncoder(config, tokenizer.vocabulary_size).eval()
    load_bert_or_lxmert(torch.nn.ModuleDict({"text": ours}), config.bert)
    theirs = BertModel.from_pretrained(config.bert).eval()(ids, mask, output_hidden_states=True).hidden_states[2]
    torch.testing.assert_close(ours(ids, mask)[mask], theirs[mask], atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=r"policy\.bert=.*shape"):
        load_bert_or_lxmert(
            torch.nn.ModuleDict({"text": TextEncoder(DuetConfig(text_layers=1, width=24), 10)}), config.bert
        )


def test_tokens_match_duets_annotations(real_root):
    records = json.loads(gzip.decompress((real_root / "extra" / "R2R_val_seen_enc.json.gz").read_bytes()))
    tokenizer = InstructionTokenizer(DuetConfig())
    for record in records:
        ids, mask = tokenizer(record["instructions"], CPU)
        assert [row[real].tolist() for row, real in zip(ids, mask, strict=True)] == record["instr_encodings"]
