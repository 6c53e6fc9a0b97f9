import pytest
import torch
from torch import nn

from habitat_sdb.vision.compiled import CompiledNetwork

NETWORK = nn.Sequential(nn.Conv2d(3, 8, 4), nn.Flatten()).requires_grad_(False)


def compile_with(monkeypatch, backend):
    """Dynamo traces as usual, and hands its graphs to `backend` rather than to Inductor."""
    torch.compiler.reset()
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda network, **options: real(network, backend=backend, **options))
    return CompiledNetwork(NETWORK)


def test_any_number_of_images_needs_only_two_graphs(monkeypatch, capsys):
    graphs = []
    compiled = compile_with(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph.forward)
    for count in (1, 2, 3, 8, 9, 21):
        for images in (torch.randn(count, 3, 4, 4), torch.randn(count, 4, 4, 3).permute(0, 3, 1, 2)):
            torch.testing.assert_close(compiled(images, (8, 2)), NETWORK(images))
    assert len(graphs) == 2 and not capsys.readouterr().err


def no_compiler(graph, inputs):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (no_compiler, "no C compiler"),
        (lambda graph, inputs: lambda *values: [graph(*values)[0].flip(0)], "differ"),
        (lambda graph, inputs: lambda *values: [graph(*values)[0] * torch.nan], "differ"),
    ],
)
def test_a_wrong_or_failed_compilation_is_reported_once_and_changes_no_feature(backend, reason, monkeypatch, capsys):
    compiled = compile_with(monkeypatch, backend)
    for images in torch.randn(2, 5, 3, 4, 4):
        torch.testing.assert_close(compiled(images, (4, 2)), NETWORK(images))
    (message,) = capsys.readouterr().err.splitlines()
    assert "uncompiled" in message and reason in message
