//! What a worker asks for when it opens a model.

use crate::credentials::variable;
use crate::v1::{DType, Hyperparameters, OpenRequest};
use crate::{Error, Mode, Result, Schedule};

#[derive(Clone, Debug)]
pub struct OpenOptions {
    /// If empty, `RANK` or "0". `Elastic` and `Async` need it.
    pub worker: String,
    /// Short for `Mode::Sync`. By default `WORLD_SIZE`.
    pub workers: Option<u32>,
    /// Takes the place of `workers`. With neither, the model keeps its mode.
    pub mode: Option<Mode>,
    /// If not empty, it must be the model's.
    pub run_id: String,
    /// How gradients and parameters travel: as float32, bfloat16 or float16. With `DtypeQ8`,
    /// gradients go as int8 and parameters come as bfloat16.
    pub wire: DType,
    /// The rate of a step that gives none, which Burn's configurations lack.
    pub lr: Option<f64>,
    /// Multiplies that rate, by the global step. A step may then give none.
    pub schedule: Option<Schedule>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            worker: String::new(),
            // What is not a number becomes 0, which the server refuses.
            workers: variable("WORLD_SIZE").map(|count| count.parse().unwrap_or(0)),
            mode: None,
            run_id: String::new(),
            wire: DType::DtypeF32,
            lr: None,
            schedule: None,
        }
    }
}

impl OpenOptions {
    /// All of the request but its model and tensors.
    pub(crate) fn request(
        self,
        mut hyperparameters: Option<Hyperparameters>,
    ) -> Result<OpenRequest> {
        let mode = self.mode.or(self.workers.map(|workers| Mode::Sync { workers }));
        let worker = match mode {
            _ if !self.worker.is_empty() => self.worker,
            None | Some(Mode::Sync { .. }) => variable("RANK").unwrap_or_else(|| "0".into()),
            Some(_) => {
                return Err(Error::invalid(
                    "Elastic and Async need a worker name; give each worker its own",
                ));
            }
        };
        if let Some(Hyperparameters { optimizer: Some(optimizer), schedule, .. }) =
            &mut hyperparameters
        {
            optimizer.lr = self.lr.or(optimizer.lr);
            *schedule = self.schedule.or(schedule.take());
        } else if self.lr.is_some() || self.schedule.is_some() {
            return Err(Error::invalid(
                "a rate and a schedule are set along with the optimizer; give it too",
            ));
        }
        Ok(OpenRequest {
            worker,
            run_id: self.run_id,
            mode: mode.map(Mode::message).transpose()?,
            hyperparameters,
            ..Default::default()
        })
    }
}
