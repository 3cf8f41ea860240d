"""Optimizers as other packages write them."""

import torch
from torch import optim


class ScheduleFree(optim.Optimizer):
    """It counts steps in its group, takes no closure, and has a temporary for each parameter."""

    def __init__(self, parameters, foreach):
        super().__init__(parameters, {"count": 0, "foreach": foreach})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight] = {
                "z": weight.clone(),
                "squares": [torch.zeros(weight.shape, device=weight.device)],
            }
        for part in [weights] if group["foreach"] else ([weight] for weight in weights):
            gradients, zs = [w.grad for w in part], [self.state[w]["z"] for w in part]
            squares = [self.state[w]["squares"][0] for w in part]
            torch._foreach_addcmul_(squares, gradients, gradients)
            updates = torch._foreach_div(gradients, torch._foreach_add(torch._foreach_sqrt(squares), 1e-8))
            torch._foreach_sub_(zs, updates, alpha=0.01)
            torch._foreach_lerp_(part, zs, 1 / group["count"])


class Lion(optim.Optimizer):
    """It replaces its state at each step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            average = self.state[weight].get("average", torch.zeros_like(weight))
            weight.sub_(average.lerp(weight.grad, 0.1).sign_(), alpha=0.01)
            self.state[weight]["average"] = average.lerp(weight.grad, 0.01)
