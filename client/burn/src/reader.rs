//! Reading a model without taking part in its training.

use std::collections::HashMap;

use burn::module::Module;

use crate::replica::Replica;
use crate::v1::{Encoding, PullRequest};
use crate::{Array, Client, Error, Result, Values, Wire, module, streams};

#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    /// Waits for the model to be created.
    pub wait: bool,
    /// If not empty, reads this checkpoint in place of the live model.
    pub checkpoint: String,
    pub wire: Wire,
}

/// A copy of a model at exactly one step. It has no seat, and no round waits for it.
pub struct Reader {
    client: Client,
    subject: PullRequest,
    replica: Replica,
    finished: bool,
}

impl Client {
    /// Reads a model, or one of its checkpoints. `NotFound` if there is none.
    pub fn read(&self, model: &str, options: ReadOptions) -> Result<Reader> {
        let (_, wire) = options.wire.dtypes();
        let subject = PullRequest {
            model: model.into(),
            checkpoint: options.checkpoint,
            wait: options.wait,
            encoding: Some(Encoding { wire: wire.into(), ..Default::default() }),
            ..Default::default()
        };
        let mut reader =
            Reader { client: self.clone(), subject, replica: Replica::default(), finished: false };
        reader.pull()?;
        reader.subject.wait = false; // From here on, a model that is missing has been deleted.
        Ok(reader)
    }
}

impl Reader {
    /// The parameters and buffers, all of one step, or the tensors of one published version, widened
    /// to `f32` or `i64`.
    pub fn arrays(&self) -> &[Array] {
        &self.replica.arrays
    }

    pub fn get(&self, name: &str) -> Option<&Array> {
        self.replica.get(name)
    }

    pub fn global_step(&self) -> u64 {
        self.replica.held.unwrap_or_default().step
    }

    /// Changes when the model is created, restored or rolled back.
    pub fn generation(&self) -> u64 {
        self.replica.held.unwrap_or_default().generation
    }

    /// Whether every worker had finished, at the step that the arrays show.
    pub fn finished(&self) -> bool {
        self.finished
    }

    /// Catches up with the server. After an error the arrays are as they were.
    pub fn pull(&mut self) -> Result<()> {
        self.refresh(None)
    }

    /// As [`Self::pull`], after waiting for a later step than `step`, for a new generation, or for
    /// every worker to finish.
    pub fn pull_after(&mut self, step: u64) -> Result<()> {
        self.refresh(Some(step))
    }

    /// Gives `module` the arrays' values, without asking the server. `InvalidArgument`, with the
    /// module as it was, unless the model has each of its float tensors in the same shape.
    pub fn load<M: Module>(&self, module: &mut M) -> Result<()> {
        let mut by_name = HashMap::new();
        for array in self.arrays().iter().filter(|array| matches!(array.values, Values::F32(_))) {
            by_name.extend(array.aliases.iter().chain([&array.name]).map(|name| (&**name, array)));
        }
        let (wanted, names) = module::read(module, None);
        for Array { name, shape, .. } in &wanted {
            let problem = match by_name.get(name.as_str()) {
                Some(found) if found.shape == *shape => continue,
                Some(found) => format!("{name:?} has shape {:?}, not {shape:?}", found.shape),
                None => format!("there is no float tensor {name:?}"),
            };
            return Err(Error::invalid(format!("model {:?}: {problem}", self.subject.model)));
        }
        module::write(module, &names, &|name| by_name.get(name).copied());
        Ok(())
    }

    fn refresh(&mut self, after: Option<u64>) -> Result<()> {
        let request = PullRequest { held: self.replica.held, after, ..self.subject.clone() };
        let update = self
            .client
            .retry(async |awaited| streams::pull(&self.client, &request, awaited).await)?;
        self.replica.apply(&update)?;
        self.finished = update.header.finished;
        Ok(())
    }
}
