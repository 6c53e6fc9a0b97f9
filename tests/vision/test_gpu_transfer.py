import pytest
import torch

from habitat_sdb.vision.sources.habitat_sim import GpuTransfer
from tests.helpers import CPU

FRAMES = torch.arange(48, dtype=torch.uint8).view(1, 4, 3, 4)


def test_frames_stay_on_the_gpu_once_each_kind_has_matched_the_hosts():
    transfer, paths = GpuTransfer(CPU, True), []

    def draw(frames, kind):
        paths.clear()
        transfer.frames(lambda on_gpu: paths.append("gpu" if on_gpu else "host") or frames, kind)
        return paths

    assert draw(0 * FRAMES, "COLOR") == ["gpu", "host"]
    assert draw(FRAMES, "COLOR") == ["gpu", "host"]
    assert draw(FRAMES, "COLOR") == ["gpu"]
    assert draw(FRAMES.float(), "DEPTH") == ["gpu", "host"]


@pytest.mark.parametrize("on_gpu", [lambda: FRAMES.flip(1), lambda: FRAMES + 1, lambda: FRAMES.view(7)])
def test_wrong_or_failed_transfers_are_reported_once_and_change_no_picture(on_gpu, capsys):
    transfer = GpuTransfer(CPU, True)
    for _ in range(2):
        assert torch.equal(transfer.frames(lambda gpu: on_gpu() if gpu else FRAMES, "COLOR"), FRAMES)
    assert capsys.readouterr().err.count("through the host") == 1
