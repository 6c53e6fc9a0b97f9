import os
import socket
import subprocess
import sys

import pytest
import torch.distributed as dist

from habitat_sdb.common import cluster

# The ranks that do not fail are deaf to it, as one is that waits in NCCL.
JOB = """
import threading
from habitat_sdb.common import distributed
from habitat_sdb.common.errors import UserError

# A script may join the job twice, to train and then to evaluate.
with distributed.process_group():
    assert distributed.all_gather_object(distributed.rank()) == [0, 1]
with distributed.process_group():
    assert distributed.all_gather_object(-distributed.rank()) == [0, -1]
    if distributed.rank() == 1:
        raise UserError("A skybox is damaged.")
    threading.Event().wait()
"""


def slurm(rank, nodes):
    step = {"NUM_TASKS": "2", "NUM_NODES": "1", "ID": "0", "NODELIST": nodes}
    own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SLURM_JOB_ID": "7"}
    return own | {f"SLURM_STEP_{key}": value for key, value in step.items()}


def test_ranks_join_twice_and_one_ranks_error_ends_them_all_with_its_message():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_PORT": str(probe.getsockname()[1]), "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1"}
    jobs = [
        subprocess.Popen(
            [sys.executable, "-c", JOB],
            env=os.environ | slurm(rank, "127.0.0.1") | address,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for job in jobs:
            err = job.communicate(timeout=60)[1]
            assert (
                job.returncode == 1 and err.endswith("error: rank 1: A skybox is damaged.\n") and "Traceback" not in err
            )
    finally:
        for job in jobs:
            job.kill()


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a1,b[2-3]", "a1"), ("r[1-2]n[07,09].ib", "r1n07.ib")]
)
def test_rank_0_is_looked_for_on_the_steps_first_node(nodes, first, monkeypatch):
    monkeypatch.setattr(os, "environ", slurm(1, nodes) | {"SLURM_LAUNCH_NODE_IPADDR": "login"})
    cluster.adopt_slurm()
    assert os.environ["MASTER_ADDR"] == first and "GLOO_SOCKET_IFNAME" not in os.environ


def test_gloo_is_given_an_interface_where_a_nodes_name_is_a_loopback_one(monkeypatch):
    monkeypatch.setattr(os, "environ", slurm(1, "n[1-2]") | {"SLURM_STEP_NUM_NODES": "2"})
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")
    monkeypatch.setattr(cluster.ifcfg, "default_interface", lambda: {"device": "eth3"})
    cluster.adopt_slurm()
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth3"


@pytest.mark.parametrize(("gpus", "nccl"), [(["a", "b"], True), (["a", "a"], False), ([None, None], False)])
def test_nccl_is_used_only_if_each_rank_has_a_gpu_of_its_own(gpus, nccl):
    store = dist.HashStore()
    store.set("gpu1", gpus[1] or "")
    assert ("nccl" in cluster.choose_backend(store, 0, 2, gpus[0])) == nccl
