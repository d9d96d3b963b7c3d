"""The Python for each kind of part, by the name that `Parts` knows it by."""

#: Each gives one rank's inputs, in [0, 1). Ranks draw equally much, and take different halves.
DATA = {
    "torch": "torch.rand(2, 6, WIDTH)[rank]",
    "numpy": "torch.tensor(numpy.random.randint(999, size=(2, 6, WIDTH))[rank]) / 1000",
    "python": "torch.tensor(random.choices(range(999), k=12 * WIDTH)).view(2, 6, -1)[rank] / 1000",
    "by step": "Stream(2 * step + rank).take(6, WIDTH)",
    "tracked": "stream.take(6, WIDTH)",
}

EMBEDDINGS = {
    "dense": "nn.Embedding(ROWS, WIDTH, padding_idx=0)",
    "sparse": "nn.Embedding(ROWS, WIDTH, sparse=True)",
    "sparse bag": "nn.EmbeddingBag(ROWS, WIDTH, sparse=True)",
    "max_norm": "nn.Embedding(ROWS, WIDTH, max_norm=0.5)",
}

LAYERS = {
    "dropout": "nn.Dropout(0.25)",
    "batch_norm": "nn.BatchNorm1d(WIDTH, eps=0.01)",
    "cumulative_norm": "nn.BatchNorm1d(WIDTH, eps=0.01, momentum=None)",
    "layer_norm": "nn.LayerNorm(WIDTH, eps=0.01)",
    "spectral_norm": "nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))",
    "queue": "layers.Queue()",
    "shuffle": "layers.Shuffle()",
    "records": "layers.Records()",
    "centre": "layers.Centre()",
    "unsaved_centre": "layers.Centre(persistent=False)",
    "unsaved_constant": "layers.Offset(torch.linspace(-1, 1, WIDTH))",
    "unsaved_random": "layers.Offset(torch.randn(WIDTH))",
    "declared_anchor": "layers.Anchor(declared=True)",
    "undeclared_anchor": "layers.Anchor(declared=False)",
    "history": "layers.History()",
    "extra_state": "layers.Annealed()",
    "complex": "layers.Gain(torch.complex64)",
    "float64": "layers.Gain(torch.float64)",
    "frozen_bfloat16": "layers.Gain(torch.bfloat16, trainable=False)",
    "shrinking": "layers.Shrinking()",
    "branch": "layers.Branch()",
}

TIES = {
    "parameter": "net.second.weight = net.first.weight",
    "storage": "net.second.weight = nn.Parameter(net.first.weight.data)",
}

FROZEN = {
    "layer": "net.first.requires_grad_(False)",
    "bias": "net.second.bias.requires_grad_(False)",
}

EDITS = {
    "clamp data": "net.head.weight.data.clamp_(-0.2, 0.2)",
    "clamp under no_grad": "with torch.no_grad():\n    net.head.weight.clamp_(-0.2, 0.2)",
    "decay all": "for param in net.parameters():\n    param.data.mul_(0.96875)",
    "shift under no_grad": "with torch.no_grad():\n    net.second.bias.add_(0.05)",
    "rebind data": "net.head.weight.data = net.head.weight.data * 0.9",
    "swap": "net.head.weight.data.copy_(net.head.weight.data.flip(1))",
    "follow": "net.first.bias.data.lerp_(net.second.bias.data, 0.2)",
    "now and then": "if step % 3 == 1:\n    net.head.bias.data.zero_()",
    "noise": "net.head.weight.data.add_(0.02 * torch.randn(1, WIDTH))",
}

#: A large `eps` keeps a gradient that is only rounding error from becoming a whole step.
OPTIMIZERS = {
    "SGD": "SGD({}, lr=0.05)",
    "SGD with momentum": "SGD({}, lr=0.03, momentum=0.8, dampening=0.1)",
    "SGD with decay": "SGD({}, lr=0.03, momentum=0.8, nesterov=True, weight_decay=0.1)",
    "Adam": "Adam({}, lr=0.02, eps=1e-2)",
    "Adam with decay": "Adam({}, lr=0.02, eps=1e-2, amsgrad=True, weight_decay=0.1)",
    "AdamW with decay": "AdamW({}, lr=0.02, eps=1e-2, weight_decay=0.2)",
    "Adagrad": "Adagrad({}, lr=0.05, eps=1e-2, lr_decay=0.1)",
    "RMSprop": "RMSprop({}, lr=0.003, eps=1e-2, momentum=0.5, centered=True)",
    "SparseAdam": "SparseAdam({}, lr=0.02, eps=1e-2)",
}

SCHEDULERS = {
    "step": "StepLR(optimizer, 2, 0.5)",
    "exponential": "ExponentialLR(optimizer, 0.8)",
    "cosine": "CosineAnnealingLR(optimizer, STEPS)",
    "warm-up": "LambdaLR(optimizer, lambda count: min(1, count / 3))",
    "one cycle": "OneCycleLR(optimizer, 0.03, total_steps=STEPS + 1)",
    "sequence": (
        "SequentialLR(optimizer, [LinearLR(optimizer, 0.2), ExponentialLR(optimizer, 0.7)], [2])"
    ),
    "plateau": "ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)",
}

#: What a script does about rates when it has no scheduler object.
OWN_RATES = {"by hand": 'for group in optimizer.param_groups:\n    group["lr"] *= 0.8'}

AVERAGES = {
    "own": "Average(net)",
    "AveragedModel": "swa_utils.AveragedModel(net)",
}

#: What a script does to its own gradients, before the step.
GRADIENT_EDITS = {
    "halve": "for param in params:\n    if param.grad is not None:\n        param.grad /= 2",
    "idle norm clip": "nn.utils.clip_grad_norm_(params, 1e6)",
    "idle value clip": "nn.utils.clip_grad_value_(params, 1e6)",
    "norm clip": "nn.utils.clip_grad_norm_(params, 0.1)",
    "value clip": "nn.utils.clip_grad_value_(params, 0.02)",
}

#: The argument `clip=`, and the statement that it stands for under DDP.
CLIPS = {
    "norm": ("stepwell.ClipNorm(0.3)", "reference.clip_norm(params, 0.3)"),
    "value": ("stepwell.ClipValue(0.05)", "reference.clip_value(params, 0.05)"),
}
