"""Refuses the frameworks' settings that cannot work with a server."""

import os
from collections.abc import Mapping
from typing import Any

import stepwell

# For each: the arguments of Accelerator and TrainingArguments, and the launcher's variable.
_SPLITTERS = {
    "FSDP": (("fsdp", "fsdp_plugin"), "FSDP"),
    "DeepSpeed": (("deepspeed", "deepspeed_plugin", "deepspeed_plugins"), "DEEPSPEED"),
    "Megatron-LM": (("megatron_lm_plugin",), "MEGATRON_LM"),
    "tensor or context parallelism": (
        ("parallelism_config", "torch_tp_plugin"),
        "PARALLELISM_CONFIG",
    ),
    "SageMaker's parallelism": ((), "SAGEMAKER"),
}


def refuse_splitting(what: str) -> stepwell.InvalidArgument:
    return stepwell.InvalidArgument(
        f"stepwell.hf cannot be used with {what}: each worker holds the whole model, and the "
        "server holds the optimizer; turn it off, or use the stock class"
    )


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Raises if `arguments` or the launcher ask for a way of splitting the model.

    Call it before the framework sees them, since it silently ignores some that cannot work.
    """
    for what, (names, variable) in _SPLITTERS.items():
        launched = os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() == "true"
        if launched or any(arguments.get(name) for name in names):
            raise refuse_splitting(what)


def check_accelerator(accelerator: Any) -> None:
    """Checks what Accelerate has made of the arguments and the machine."""
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise refuse_splitting(kind)
    if accelerator.mixed_precision == "fp8":
        raise stepwell.InvalidArgument(
            'fp8 replaces layers after the optimizer is made; use mixed precision "bf16"'
        )
    if accelerator.use_stateful_dataloader:
        raise stepwell.InvalidArgument(
            "a job keeps its own place in the data; turn use_stateful_dataloader off"
        )
    launched = os.environ.get("WORLD_SIZE") or "1"
    if accelerator.num_processes == 1 and launched != "1":
        raise stepwell.InvalidArgument(
            f"WORLD_SIZE is {launched}, but Accelerate takes this worker to be alone and would "
            "give it all the data; without a GPU, pass use_cpu=True to TrainingArguments or "
            "cpu=True to Accelerator"
        )
