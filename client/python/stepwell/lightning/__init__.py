"""Stepwell for Lightning.

trainer = lightning.Trainer(strategy=stepwell.lightning.StepwellStrategy(name="resnet"))
"""

from stepwell.lightning._strategy import StepwellStrategy

__all__ = ["StepwellStrategy"]
