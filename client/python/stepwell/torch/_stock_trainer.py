"""Notices Transformers' own Trainer, which takes its position from checkpoints alone."""

import inspect
import sys

import stepwell


def check_position(step: int, exactly: bool) -> None:
    """Raises if such a Trainer is the caller, and has not resumed a job that is at `step`.

    Unless `exactly`, the Trainer's steps are not the model's, and any but the first will do.
    """
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe() if kind else None
    while kind and (frame := frame and frame.f_back):
        if isinstance(trainer := frame.f_locals.get("self"), kind):
            own = trainer.state.global_step
            if own != step if exactly else own == 0:
                raise stepwell.InvalidArgument(
                    f"the model is at step {step}, and transformers.Trainer has gone back to step "
                    f"{own} of its data and schedule; train with stepwell.hf.Trainer, which "
                    "resumes from the server"
                )
            return
