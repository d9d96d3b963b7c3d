"""Stepwell for Hugging Face: use this `Trainer` or `Accelerator` in place of the stock one.

trainer = stepwell.hf.Trainer(model, args, train_dataset=data, name="gpt2")
accelerator = stepwell.hf.Accelerator(name="bert")

Transformers is imported only when `Trainer` is asked for.
"""

from typing import TYPE_CHECKING

from stepwell.hf._accelerator import Accelerator

if TYPE_CHECKING:
    from stepwell.hf._trainer import Trainer
else:

    def __getattr__(name: str) -> type:
        if name != "Trainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from stepwell.hf._trainer import Trainer

        return Trainer


__all__ = ["Accelerator", "Trainer"]
