"""Fitting pFedNavi's mixing coefficients: alpha for layer selection (Eq. 1), and W for parameter fusion (Eq. 2).

FedALA's W takes the same steps. Each step writes a mixture of the global and personal weights into the network, and
the chain rule turns the network's gradient into alpha's or W's. Shapes: G parameter groups, the paper's layers.
"""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from habitat_sdb.configs.federated import FederatedConfig
from habitat_sdb.runs.clients import Weights

# Takes a batch's number, and returns the imitation loss of the network's present weights on that batch.
BatchLoss = Callable[[int], Tensor]

_CONVERGENCE_WINDOW = 5
_MIN_IMPROVEMENT = 0.01


def fit_alpha(
    parameters: Mapping[str, nn.Parameter],
    groups: Mapping[str, Sequence[str]],
    global_weights: Weights,
    personal: Weights,
    batch_loss: BatchLoss,
    config: FederatedConfig,
) -> dict[str, float]:
    """Returns each group's alpha, fitted in `(1 - alpha) * global + alpha * personal`.

    The network holds the global weights of these groups before and afterwards.
    """
    trial = {name: parameters[name] for names in groups.values() for name in names}
    if not trial:
        return {}
    device = next(iter(trial.values())).device
    alpha_G = torch.full((len(groups),), 0.5, device=device)
    optimiser = torch.optim.Adam([alpha_G], config.alpha_lr)
    # These are views of alpha_G, so they follow its steps.
    alpha_of = {name: alpha for alpha, names in zip(alpha_G, groups.values(), strict=True) for name in names}
    for step in range(config.alpha_steps):
        mix_into(trial, global_weights, personal, alpha_of)
        gradient = _gradients(batch_loss(step), trial)
        # dL/dalpha = <dL/dtheta, personal - global>, summed over the group's tensors.
        slope = {name: gradient[name].flatten() @ (personal[name] - global_weights[name]).flatten() for name in trial}
        alpha_G.grad = torch.stack([torch.stack([slope[name] for name in names]).sum() for names in groups.values()])
        optimiser.step()
        alpha_G.clamp_(0, 1)
    with torch.no_grad():
        for name, parameter in trial.items():
            parameter.copy_(global_weights[name])
    return dict(zip(groups, alpha_G.tolist(), strict=True))


def fit_fusion(
    parameters: Mapping[str, nn.Parameter],
    names: Iterable[str],
    global_weights: Weights,
    personal: Weights,
    previous_fusion: Weights,
    batch_loss: BatchLoss,
    config: FederatedConfig,
    to_convergence: bool,
) -> tuple[Weights, int]:
    """Fits W in `personal + W * (global - personal)` for the named tensors, and leaves that fusion in the network.

    Returns W, which has an entry for each element, and the number of steps taken.
    """
    fused = {name: parameters[name] for name in names}
    if not fused:
        return {}, 0
    fusion = starting_fusion(fused, previous_fusion, config.w_init)
    optimiser = _fusion_optimiser(fusion, config)
    max_steps = config.w_max_steps if to_convergence else config.w_steps
    losses: list[float] = []
    steps = 0
    while steps < max_steps and not has_converged(losses):
        mix_into(fused, personal, global_weights, fusion)
        loss = batch_loss(config.alpha_steps + steps)
        step_fusion(loss, fused, global_weights, personal, fusion, optimiser)
        steps += 1
        # Reading the loss makes the host wait for the GPU, so only the fit that needs it does.
        if to_convergence:
            losses.append(loss.item())
    mix_into(fused, personal, global_weights, fusion)
    return fusion, steps


def starting_fusion(fused: Mapping[str, nn.Parameter], previous: Weights, initial: float) -> Weights:
    """Returns each parameter's W: a copy of the client's last one, or else `initial` in every element."""
    fusion = {}
    for name, parameter in fused.items():
        if name in previous:
            fusion[name] = previous[name].to(parameter.device, copy=True)
        else:
            fusion[name] = torch.full_like(parameter, initial)
    return fusion


def step_fusion(
    loss: Tensor,
    fused: Mapping[str, nn.Parameter],
    global_weights: Weights,
    personal: Weights,
    fusion: Weights,
    optimiser: torch.optim.Optimizer,
) -> None:
    """Takes one step on W, given the loss of the network that holds its fusion, and clamps W to [0, 1]."""
    for name, gradient in _gradients(loss, fused).items():
        # dL/dW = dL/dtheta * (global - personal).
        fusion[name].grad = (global_weights[name] - personal[name]).mul_(gradient)
    optimiser.step()
    for w in fusion.values():
        w.clamp_(0, 1)


@torch.no_grad()
def mix_into(parameters: Mapping[str, nn.Parameter], start: Weights, end: Weights, share: Mapping[str, Tensor]) -> None:
    """Writes `start + share * (end - start)` into each of the parameters."""
    for name, parameter in parameters.items():
        torch.lerp(start[name], end[name], share[name], out=parameter)


def has_converged(losses: Sequence[float]) -> bool:
    """Returns whether the mean of the last five losses fails to beat that of the five before by 1%."""
    if len(losses) < 2 * _CONVERGENCE_WINDOW:
        return False
    latest = statistics.fmean(losses[-_CONVERGENCE_WINDOW:])
    before = statistics.fmean(losses[-2 * _CONVERGENCE_WINDOW : -_CONVERGENCE_WINDOW])
    return latest > (1 - _MIN_IMPROVEMENT) * before


def _fusion_optimiser(fusion: Weights, config: FederatedConfig) -> torch.optim.Optimizer:
    if config.w_optimiser == "sgd":
        return torch.optim.SGD(fusion.values(), config.w_lr)
    # W's gradient is a small gradient times a small difference, which the usual eps would swamp.
    return torch.optim.Adam(fusion.values(), config.w_lr, eps=1e-12, fused=True)


def _gradients(loss: Tensor, parameters: Mapping[str, nn.Parameter]) -> Weights:
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(parameters, gradients, strict=True))
