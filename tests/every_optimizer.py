"""Each optimizer beyond the five common ones, with options that are not its defaults."""

import stepwell

_ADAM = {"lr": 0.03, "betas": (0.6, 0.7), "eps": 0.01, "weight_decay": 0.2, "maximize": True}

#: By the name of the class.
OPTIONS = {
    "Adadelta": {"lr": 0.5, "rho": 0.6, "eps": 0.01, "weight_decay": 0.2, "maximize": True},
    "Adamax": _ADAM,
    "RAdam": _ADAM | {"betas": (0.6, 0.95), "decoupled_weight_decay": True},
    "NAdam": _ADAM | {"momentum_decay": 0.5, "decoupled_weight_decay": True},
    "ASGD": {"lr": 0.1, "lambd": 0.3, "alpha": 0.5, "t0": 1, "weight_decay": 0.2, "maximize": True},
    "Rprop": {"lr": 0.1, "etas": (0.3, 1.5), "step_sizes": (0.02, 0.2), "maximize": True},
    "Adan": _ADAM | {"betas": (0.6, 0.7, 0.8), "no_prox": True},
    "LAMB": _ADAM,
    "Adafactor": {
        "lr": 0.03,
        "beta2_decay": -0.5,
        "eps": (0.01, 0.1),
        "d": 1.1,
        "weight_decay": 0.2,
        "maximize": True,
        "square_eps": 0.01,
        "relative_step": False,
        "scale_parameter": False,
    },
    "Muon": {
        "lr": 0.03,
        "weight_decay": 0.2,
        "momentum": 0.6,
        "nesterov": False,
        "ns_coefficients": (2, -1.5, 0.5),
        "eps": 0.01,
        "ns_steps": 3,
        "adjust_lr_fn": "match_rms_adamw",
        "sgd_momentum": True,
        "dampening": 0.3,
    },
}


def make(kind, **options):
    return getattr(stepwell, kind)(**OPTIONS[kind] | options)
