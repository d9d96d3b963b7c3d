"""Optimizers for which PyTorch is no exact judge, from their papers and in float64."""

import math

import torch


class Formula(torch.optim.Optimizer):
    """A subclass has `update(p, g, state, t, **options)`, which returns the new parameter."""

    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    t = state["step"] = state.get("step", 0) + 1
                    g = -p.grad if group.get("maximize") else p.grad
                    p.copy_(self.update(p, g, state, t, **group))


def averaged(state, slot, beta, value):
    state[slot] = beta * state.get(slot, 0) + (1 - beta) * value
    return state[slot]


class Adan(Formula):
    def update(self, p, g, state, t, lr, betas, eps, weight_decay, no_prox, **_):
        b1, b2, b3 = betas
        change = g + state.get("neg_pre_grad", -g)
        state["neg_pre_grad"] = -g
        m = averaged(state, "exp_avg", b1, g) / (1 - b1**t)
        d = averaged(state, "exp_avg_diff", b2, change) / (1 - b2**t)
        v = averaged(state, "exp_avg_sq", b3, (g + b2 * change) ** 2) / (1 - b3**t)
        step = lr * (m + b2 * d) / (v.sqrt() + eps)
        decay = lr * weight_decay
        return (1 - decay) * p - step if no_prox else (p - step) / (1 + decay)


class LAMB(Formula):
    def update(self, p, g, state, t, lr, betas, eps, weight_decay, use_trust_ratio, **_):
        m = averaged(state, "exp_avg", betas[0], g) / (1 - betas[0] ** t)
        v = averaged(state, "exp_avg_sq", betas[1], g * g) / (1 - betas[1] ** t)
        direction = m / (v.sqrt() + eps) + weight_decay * p
        trusts = use_trust_ratio and p.norm() > 0 and direction.norm() > 0
        return p - lr * (p.norm() / direction.norm() if trusts else 1) * direction


class Muon(Formula):
    """Applies the iteration's polynomial to the singular values, and multiplies no matrices."""

    def update(self, p, g, state, t, lr, momentum, sgd_momentum, dampening, **options):
        if sgd_momentum:
            m = g if t == 1 else momentum * state["momentum_buffer"] + (1 - dampening) * g
            state["momentum_buffer"], ahead = m, g + momentum * m
        else:
            m = averaged(state, "momentum_buffer", momentum, g)
            ahead = (1 - momentum) * g + momentum * m
        x = ahead if options["nesterov"] else m
        u, s, vh = torch.linalg.svd(x / max(x.norm(), options["eps"]), full_matrices=False)
        a, b, c = options["ns_coefficients"]
        for _ in range(options["ns_steps"]):
            s = a * s + b * s**3 + c * s**5
        rows, columns = p.shape
        factor = {
            "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
            "spectral_unclamped": math.sqrt(rows / columns),
        }.get(options["adjust_lr_fn"], math.sqrt(max(1, rows / columns)))
        return (1 - lr * options["weight_decay"]) * p - lr * factor * (u * s) @ vh
