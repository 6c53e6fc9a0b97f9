"""pFedNavi's first two stages: choosing layers by alpha, and fusing them by W (Eqs. 1-2).

The network is a workspace: each step writes a mixture of two sets of weights into it, and the chain rule turns
its gradient into alpha's or W's.
"""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.runs.clients import Weights

# The imitation loss of the network as it stands, on the batch of a given number.
BatchLoss = Callable[[int], Tensor]

_WINDOW = 5
_IMPROVEMENT = 0.01


def _gradients(loss: Tensor, parameters: Mapping[str, nn.Parameter]) -> Weights:
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(parameters, gradients, strict=True))


@torch.no_grad()
def mix_into(parameters: Mapping[str, nn.Parameter], start: Weights, end: Weights, share: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        torch.lerp(start[name], end[name], share[name], out=parameter)


def fit_alpha(
    parameters: Mapping[str, nn.Parameter],
    groups: Mapping[str, Sequence[str]],
    global_weights: Weights,
    own: Weights,
    batch_loss: BatchLoss,
    config: FederatedConfig,
) -> dict[str, float]:
    """Each group's share of the client's own weights. Leaves the global weights in the network, as it found them."""
    trial = {name: parameters[name] for names in groups.values() for name in names}
    if not trial:
        return {}
    alpha_G = torch.full((len(groups),), 0.5, device=next(iter(trial.values())).device)
    optimiser = torch.optim.Adam([alpha_G], config.alpha_lr)
    share = {name: alpha for alpha, names in zip(alpha_G, groups.values(), strict=True) for name in names}
    for step in range(config.alpha_steps):
        mix_into(trial, global_weights, own, share)
        gradient = _gradients(batch_loss(step), trial)
        slope = {name: gradient[name].flatten() @ (own[name] - global_weights[name]).flatten() for name in trial}
        alpha_G.grad = torch.stack([torch.stack([slope[name] for name in names]).sum() for names in groups.values()])
        optimiser.step()
        alpha_G.clamp_(0, 1)
    fitted = dict(zip(groups, alpha_G.tolist(), strict=True))
    with torch.no_grad():
        for name, parameter in trial.items():
            parameter.copy_(global_weights[name])
    return fitted


def has_converged(losses: Sequence[float]) -> bool:
    if len(losses) < 2 * _WINDOW:
        return False
    return statistics.fmean(losses[-_WINDOW:]) > (1 - _IMPROVEMENT) * statistics.fmean(losses[-2 * _WINDOW : -_WINDOW])


def fit_fusion(
    parameters: Mapping[str, nn.Parameter],
    names: Iterable[str],
    global_weights: Weights,
    own: Weights,
    kept: Weights,
    batch_loss: BatchLoss,
    config: FederatedConfig,
    to_convergence: bool,
) -> tuple[Weights, int]:
    """W, each element's share of the global weights, and the steps taken. Leaves Eq. 2's result in the network."""
    fused = {name: parameters[name] for name in names}
    if not fused:
        return {}, 0
    fusion = {
        name: kept[name].to(parameter.device, copy=True) if name in kept else torch.full_like(parameter, config.w_init)
        for name, parameter in fused.items()
    }
    optimiser: torch.optim.Optimizer = torch.optim.SGD(fusion.values(), config.w_lr)
    if config.w_optimiser == "adam":
        # W's gradient is a small gradient times a small difference, which the usual eps would swamp.
        optimiser = torch.optim.Adam(fusion.values(), config.w_lr, eps=1e-12, fused=True)
    losses: list[float] = []
    steps = 0
    while steps < (config.w_max_steps if to_convergence else config.w_steps) and not has_converged(losses):
        mix_into(fused, own, global_weights, fusion)
        loss = batch_loss(config.alpha_steps + steps)
        for name, gradient in _gradients(loss, fused).items():
            fusion[name].grad = (global_weights[name] - own[name]).mul_(gradient)
        optimiser.step()
        for share in fusion.values():
            share.clamp_(0, 1)
        steps += 1
        # Reading the loss makes the host wait, so only the fit that needs it does.
        if to_convergence:
            losses.append(loss.item())
    mix_into(fused, own, global_weights, fusion)
    return fusion, steps
