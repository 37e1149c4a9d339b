"""Optimizers as users write them."""

import torch


class SignMomentum(torch.optim.Optimizer):
    """Works on each element alone. It counts steps in a Python number, and rebinds its momentum at every step."""

    def __init__(self, params, lr, beta=0.9, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "beta": beta, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p] if p in self.state else self.state.setdefault(p, {"count": 0, "momentum": 0})
                state["count"] += 1
                state["momentum"] = group["beta"] * state["momentum"] + p.grad
                p -= group["lr"] * ((50 * state["momentum"]).tanh() / state["count"] + group["weight_decay"] * p)


class RowNormed(torch.optim.Optimizer):
    """Needs whole matrices. Its state has a list of tensors in another shape and dtype, and its groups count steps."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                norms = self.state[p].setdefault("norms", [])
                norms[:] = [*norms[-1:], p.grad.double().norm(dim=-1, keepdim=True)]
                p -= group["lr"] * p.grad / (sum(norms).float() + 1e-2) / group["steps"]


class Slowing(torch.optim.SGD):
    """Keeps a count outside `state`, and so has a `state_dict` of its own."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["lr"] /= self.count
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state.pop("count")
        super().load_state_dict(state)
