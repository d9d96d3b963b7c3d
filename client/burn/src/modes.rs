//! When a round closes.

use std::time::Duration;

use crate::v1::{self, mode};
use crate::{Error, Result};

const LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Mode {
    /// Once each of `workers` workers has pushed, skipped or finished.
    Sync {
        workers: u32,
    },
    Elastic(Elastic),
    Async(Async),
}

/// A round closes once every live worker has pushed or skipped, or `grace` after the
/// `min_workers`-th has. Workers come and go at any step, and a late push is turned away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Elastic {
    pub min_workers: u32,
    pub grace: Duration,
    /// A worker that is silent for this long is not waited for. An open model is never silent.
    pub lease: Duration,
}

impl Elastic {
    pub fn new(min_workers: u32, grace: Duration) -> Self {
        Self { min_workers, grace, lease: LEASE }
    }
}

/// Each `pushes_per_step` pushes are a step, whatever step they started from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Async {
    /// A push made from parameters that are more steps old than this is turned away.
    pub max_staleness: Option<u64>,
    /// A worker waits while it is more pushes ahead of the slowest live one than this.
    pub max_ahead: Option<u64>,
    pub pushes_per_step: u32,
    /// Gradients are multiplied by (1 + staleness) to the power of minus this.
    pub staleness_exponent: f64,
    /// As in [`Elastic`].
    pub lease: Duration,
}

impl Default for Async {
    fn default() -> Self {
        Self {
            max_staleness: None,
            max_ahead: None,
            pushes_per_step: 1,
            staleness_exponent: 0.0,
            lease: LEASE,
        }
    }
}

impl From<Elastic> for Mode {
    fn from(options: Elastic) -> Self {
        Self::Elastic(options)
    }
}

impl From<Async> for Mode {
    fn from(options: Async) -> Self {
        Self::Async(options)
    }
}

impl Mode {
    /// Refuses a 0 that the protocol would take for "the default". The server checks the rest.
    pub(crate) fn message(self) -> Result<v1::Mode> {
        let kind = match self {
            Self::Elastic(Elastic { lease, .. }) | Self::Async(Async { lease, .. })
                if lease.is_zero() =>
            {
                return Err(Error::invalid("lease must be positive"));
            }
            Self::Async(Async { pushes_per_step: 0, .. }) => {
                return Err(Error::invalid("pushes_per_step must be at least 1"));
            }
            Self::Sync { workers } => mode::Kind::Sync(mode::Sync { workers }),
            Self::Elastic(options) => mode::Kind::Elastic(mode::Elastic {
                min_workers: options.min_workers,
                grace: options.grace.as_secs_f64(),
                lease: options.lease.as_secs_f64(),
            }),
            Self::Async(options) => mode::Kind::Asynchronous(mode::Async {
                max_staleness: options.max_staleness,
                max_ahead: options.max_ahead,
                pushes_per_step: options.pushes_per_step,
                staleness_exponent: options.staleness_exponent,
                lease: options.lease.as_secs_f64(),
            }),
        };
        Ok(v1::Mode { kind: Some(kind) })
    }
}
