//! Schedules, which the server follows. Each is a factor on every learning rate, as a function of t:
//! the number of steps that the model has taken. Each converts into a [`Schedule`].
//!
//! In each, `warmup` steps come first, at (t + 1) / warmup of the first factor. Then t starts again.

use crate::v1::Schedule;
use crate::v1::schedule::{self, Kind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConstantLR {
    pub factor: f64,
    pub warmup: u64,
}

impl Default for ConstantLR {
    fn default() -> Self {
        Self { factor: 1.0, warmup: 0 }
    }
}

impl From<ConstantLR> for Schedule {
    fn from(from: ConstantLR) -> Self {
        let curve = schedule::Constant { factor: Some(from.factor) };
        Self { kind: Some(Kind::Constant(curve)), warmup: Some(from.warmup) }
    }
}

/// From `start_factor` at 0 to `end_factor` at `steps`, where it stays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearLR {
    pub steps: u64,
    pub start_factor: f64,
    pub end_factor: f64,
    pub warmup: u64,
}

impl LinearLR {
    pub fn new(steps: u64) -> Self {
        Self { steps, start_factor: 1.0, end_factor: 0.0, warmup: 0 }
    }
}

impl From<LinearLR> for Schedule {
    fn from(from: LinearLR) -> Self {
        let curve = schedule::Linear {
            steps: Some(from.steps),
            start_factor: Some(from.start_factor),
            end_factor: Some(from.end_factor),
        };
        Self { kind: Some(Kind::Linear(curve)), warmup: Some(from.warmup) }
    }
}

/// Half a cosine, from 1 at 0 to `end_factor` at `steps`, where it stays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CosineLR {
    pub steps: u64,
    pub end_factor: f64,
    pub warmup: u64,
}

impl CosineLR {
    pub fn new(steps: u64) -> Self {
        Self { steps, end_factor: 0.0, warmup: 0 }
    }
}

impl From<CosineLR> for Schedule {
    fn from(from: CosineLR) -> Self {
        let curve = schedule::Cosine { steps: Some(from.steps), end_factor: Some(from.end_factor) };
        Self { kind: Some(Kind::Cosine(curve)), warmup: Some(from.warmup) }
    }
}

/// gamma^t.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExponentialLR {
    pub gamma: f64,
    pub warmup: u64,
}

impl ExponentialLR {
    pub fn new(gamma: f64) -> Self {
        Self { gamma, warmup: 0 }
    }
}

impl From<ExponentialLR> for Schedule {
    fn from(from: ExponentialLR) -> Self {
        let curve = schedule::Exponential { gamma: Some(from.gamma) };
        Self { kind: Some(Kind::Exponential(curve)), warmup: Some(from.warmup) }
    }
}

/// gamma^floor(t / step_size).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepLR {
    pub step_size: u64,
    pub gamma: f64,
    pub warmup: u64,
}

impl StepLR {
    pub fn new(step_size: u64) -> Self {
        Self { step_size, gamma: 0.1, warmup: 0 }
    }
}

impl From<StepLR> for Schedule {
    fn from(from: StepLR) -> Self {
        let curve = schedule::Step { step_size: Some(from.step_size), gamma: Some(from.gamma) };
        Self { kind: Some(Kind::Step(curve)), warmup: Some(from.warmup) }
    }
}

/// model_size^-0.5 * min(s^-0.5, s * warmup_steps^-1.5), where s is t + 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NoamLR {
    pub model_size: u64,
    pub warmup_steps: u64,
    pub warmup: u64,
}

impl NoamLR {
    pub fn new(model_size: u64, warmup_steps: u64) -> Self {
        Self { model_size, warmup_steps, warmup: 0 }
    }
}

impl From<NoamLR> for Schedule {
    fn from(from: NoamLR) -> Self {
        let curve = schedule::Noam {
            model_size: Some(from.model_size),
            warmup_steps: Some(from.warmup_steps),
        };
        Self { kind: Some(Kind::Noam(curve)), warmup: Some(from.warmup) }
    }
}

/// The next schedule takes over at each milestone, with t counted from there. Milestones rise, and
/// there is one fewer of them than of schedules.
#[derive(Clone, Debug, PartialEq)]
pub struct SequentialLR {
    pub schedules: Vec<Schedule>,
    pub milestones: Vec<u64>,
    pub warmup: u64,
}

impl SequentialLR {
    pub fn new(schedules: Vec<Schedule>, milestones: Vec<u64>) -> Self {
        Self { schedules, milestones, warmup: 0 }
    }
}

impl From<SequentialLR> for Schedule {
    fn from(from: SequentialLR) -> Self {
        let curve = schedule::Sequential { schedules: from.schedules, milestones: from.milestones };
        Self { kind: Some(Kind::Sequential(curve)), warmup: Some(from.warmup) }
    }
}
