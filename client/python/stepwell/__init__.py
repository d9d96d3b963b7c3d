"""The client of Stepwell, a parameter and optimizer server that survives kill -9.

    client = stepwell.connect("127.0.0.1:7450")
    with client.open("mnist", {"w": w0}, optimizer=stepwell.AdamW(lr=1e-3)) as model:
        while model.global_step < steps:
            model.step({"w": gradient(model.params["w"])})

For PyTorch, see `stepwell.torch`.
"""

from stepwell._client import Client, connect
from stepwell._errors import (
    AlreadyExists,
    Diverged,
    Error,
    FeedBroken,
    Fenced,
    InvalidArgument,
    NonFinite,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    RolledBack,
    StateLost,
    Timeout,
    Unavailable,
)
from stepwell._model import Model
from stepwell._modes import Async, Elastic, Sync
from stepwell._optimizers import (
    ASGD,
    FTRL,
    LAMB,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    ClipNorm,
    ClipValue,
    Lion,
    Muon,
    NAdam,
    Optimizer,
    RAdam,
    RMSprop,
    RowwiseAdagrad,
    Rprop,
)
from stepwell._reader import Reader
from stepwell._results import (
    Backup,
    BackupStatus,
    Checkpoint,
    CopyStatus,
    ModelStatus,
    ReplicationStatus,
    Reply,
    Restored,
    ServerStatus,
    ShardStatus,
    TableStatus,
    WorkerStatus,
)
from stepwell._row_writer import Editor
from stepwell._schedules import (
    ConstantLR,
    CosineLR,
    ExponentialLR,
    LinearLR,
    NoamLR,
    Schedule,
    SequentialLR,
    StepLR,
)
from stepwell._serve import Server, serve
from stepwell._tables import Normal, RowBatch, RowRecords, Rows, Table
from stepwell._top_k import TopK

__version__ = "0.2.0"

__all__ = [
    "ASGD",
    "FTRL",
    "LAMB",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AlreadyExists",
    "Async",
    "Backup",
    "BackupStatus",
    "Checkpoint",
    "Client",
    "ClipNorm",
    "ClipValue",
    "ConstantLR",
    "CopyStatus",
    "CosineLR",
    "Diverged",
    "Editor",
    "Elastic",
    "Error",
    "ExponentialLR",
    "FeedBroken",
    "Fenced",
    "InvalidArgument",
    "LinearLR",
    "Lion",
    "Model",
    "ModelStatus",
    "Muon",
    "NAdam",
    "NoamLR",
    "NonFinite",
    "Normal",
    "NotFound",
    "Optimizer",
    "PermissionDenied",
    "RAdam",
    "RMSprop",
    "Reader",
    "ReplicationStatus",
    "Reply",
    "ResourceExhausted",
    "Restored",
    "RolledBack",
    "RowBatch",
    "RowRecords",
    "Rows",
    "RowwiseAdagrad",
    "Rprop",
    "Schedule",
    "SequentialLR",
    "Server",
    "ServerStatus",
    "ShardStatus",
    "StateLost",
    "StepLR",
    "Sync",
    "Table",
    "TableStatus",
    "Timeout",
    "TopK",
    "Unavailable",
    "WorkerStatus",
    "connect",
    "serve",
]
