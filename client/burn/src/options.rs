//! What a worker asks for when it opens a model.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use crate::credentials::variable;
use crate::groups::share_rate;
use crate::v1::{DType, Hyperparameters, OpenRequest};
use crate::{Error, Mode, Result, Schedule};

/// How gradients and parameters travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wire {
    #[default]
    F32,
    Bf16,
    F16,
    /// Gradients go as int8, and parameters come as bfloat16.
    Int8,
}

impl Wire {
    /// The types of gradients and of parameters.
    pub(crate) fn dtypes(self) -> (DType, DType) {
        match self {
            Self::F32 => (DType::DtypeF32, DType::DtypeF32),
            Self::Bf16 => (DType::DtypeBf16, DType::DtypeBf16),
            Self::F16 => (DType::DtypeF16, DType::DtypeF16),
            Self::Int8 => (DType::DtypeQ8, DType::DtypeBf16),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    /// If empty, `RANK` or "0". `Elastic` and `Async` need it.
    pub worker: String,
    /// By default the model's. But a new model or a Sync one gets `WORLD_SIZE` workers if that is
    /// set, and one if `worker` is empty too.
    pub mode: Option<Mode>,
    /// It must be the model's, or empty if that has none.
    pub run_id: String,
    pub wire: Wire,
    /// The rate of a step that gives none, which Burn's configurations lack. It is also that of
    /// each group that has none of its own.
    pub lr: Option<f64>,
    /// Multiplies that rate, by the global step. A step may then not change it.
    pub schedule: Option<Schedule>,
    /// Takes the seat even if its worker is alive in another process.
    pub takeover: bool,
    /// The model keeps the groups, clipping and schedule that are not given, unless these are set.
    pub remove_groups: bool,
    pub remove_clip: bool,
    pub remove_schedule: bool,
}

impl OpenOptions {
    /// All of the request but its model and tensors.
    pub(crate) fn request(
        self,
        mut hyperparameters: Option<Hyperparameters>,
    ) -> Result<OpenRequest> {
        // What is not a number becomes 0, which the server refuses.
        let launched = variable("WORLD_SIZE").map(|count| count.parse().unwrap_or(0));
        let workers = launched.or(self.worker.is_empty().then_some(1));
        let mode_is_default = self.mode.is_none();
        let mode = self.mode.or(workers.map(|workers| Mode::Sync { workers }));
        let worker = match mode {
            _ if !self.worker.is_empty() => self.worker,
            Some(Mode::Sync { .. }) => variable("RANK").unwrap_or_else(|| "0".into()),
            _ => {
                return Err(Error::invalid(
                    "Elastic and Async need a worker name; give each worker its own",
                ));
            }
        };
        if let Some(lr) = self.lr {
            let optimizer = hyperparameters.as_mut().and_then(|given| given.optimizer.as_mut());
            let lacking = || Error::invalid("a rate is set along with the optimizer; give it too");
            optimizer.ok_or_else(lacking)?.lr = Some(lr);
        }
        hyperparameters.iter_mut().for_each(share_rate);
        if let Some(schedule) = self.schedule {
            hyperparameters.get_or_insert_default().schedule = Some(schedule);
        }
        Ok(OpenRequest {
            worker,
            run_id: self.run_id,
            mode: mode.map(|mode| mode.message()).transpose()?,
            mode_is_default,
            process: process_id(),
            takeover: self.takeover,
            remove_groups: self.remove_groups,
            remove_clip: self.remove_clip,
            remove_schedule: self.remove_schedule,
            hyperparameters,
            ..Default::default()
        })
    }
}

/// Random, and the same for as long as this process lives.
pub(crate) fn process_id() -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SEED.hash_one(std::process::id()) | 1
}
