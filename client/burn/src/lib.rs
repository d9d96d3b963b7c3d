//! Trains a Burn module through a Stepwell server.
//!
//! [`RemoteOptimizer`] takes the place of what a Burn optimizer's `init()` returns. Below it,
//! [`Model`] is a worker that knows nothing of Burn. A [`Client`] also makes [`Reader`]s, and manages
//! checkpoints. Every call blocks, rides out a restart or a failover, and must not be made from
//! inside a Tokio runtime.
//!
//! Options and the messages of [`v1`] gain fields over time, so end their literals with
//! `..Default::default()`.

mod channel;
mod checkpoints;
mod client;
mod config;
mod credentials;
mod error;
mod frames;
mod groups;
mod heartbeat;
mod model;
mod modes;
mod module;
mod optimizer;
mod options;
mod rate;
mod reader;
mod replica;
mod routes;
mod schedules;
mod streams;

pub use client::{Client, ConnectOptions};
pub use config::OptimizerConfig;
pub use error::{Error, ErrorKind, Result};
pub use frames::{Array, Values};
pub use groups::Optimizers;
pub use model::Model;
pub use modes::{Async, Elastic, Mode};
pub use optimizer::RemoteOptimizer;
pub use options::{OpenOptions, Wire};
pub use rate::Rate;
pub use reader::{ReadOptions, Reader};
pub use schedules::{ConstantLR, CosineLR, ExponentialLR, LinearLR, NoamLR, SequentialLR, StepLR};
pub use v1::Schedule;

/// The protocol's messages. The `.proto` files describe them. The generated client beside them is
/// not part of this crate's interface, and changes with `tonic`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("stepwell.v1");
}
