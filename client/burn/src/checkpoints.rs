//! Keeping, restoring and removing what the servers hold.

use std::hash::{BuildHasher, RandomState};

use tonic::Request;

use crate::channel::Stub;
use crate::client::Answer;
use crate::options::process_id;
use crate::v1::{self, Checkpoint, RestoreResponse};
use crate::{Client, Error, ErrorKind, Result};

impl Client {
    /// Keeps the model's current step under a name, with optimizer state and cursors.
    /// `AlreadyExists` if the name is taken.
    pub fn checkpoint(&self, model: &str, name: &str) -> Result<Checkpoint> {
        let request = v1::CreateCheckpointRequest {
            model: model.into(),
            name: name.into(),
            request_id: request_id(),
        };
        self.ask(request, async |mut lead, request| lead.create_checkpoint(request).await)
    }

    /// A model's checkpoints, oldest first.
    pub fn checkpoints(&self, model: &str) -> Result<Vec<Checkpoint>> {
        let request = v1::ListCheckpointsRequest { model: model.into() };
        let list =
            self.ask(request, async |mut lead, request| lead.list_checkpoints(request).await);
        Ok(list?.checkpoints)
    }

    /// Returns a model to a checkpoint, after checkpointing the state that this replaces. Its
    /// workers get `RolledBack`, and must open it again.
    pub fn restore(&self, model: &str, name: &str) -> Result<RestoreResponse> {
        let request =
            v1::RestoreRequest { model: model.into(), name: name.into(), request_id: request_id() };
        self.ask(request, async |mut lead, request| lead.restore(request).await)
    }

    /// Removes one checkpoint. `NotFound` if there is none of that name.
    pub fn delete_checkpoint(&self, model: &str, name: &str) -> Result<()> {
        let Some(kept) = self.checkpoints(model)?.into_iter().find(|kept| kept.name == name) else {
            let message = format!("model {model:?}: there is no checkpoint {name:?}");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let request = v1::DeleteCheckpointRequest {
            model: model.into(),
            name: kept.name,
            created_unix_micros: kept.created_unix_micros,
        };
        self.remove(request, async |mut lead, request| lead.delete_checkpoint(request).await)
    }

    /// Removes a model and its checkpoints. Without `force`, `AlreadyExists` if another process is
    /// training it.
    pub fn delete(&self, model: &str, force: bool) -> Result<()> {
        let question = v1::GetStatusRequest { model: model.into() };
        let status =
            self.ask(question, async |mut lead, request| lead.get_status(request).await)?;
        let request = v1::DeleteRequest {
            model: model.into(),
            generation: status.models.first().map_or(0, |found| found.generation),
            process: process_id(),
            force,
        };
        self.remove(request, async |mut lead, request| lead.delete(request).await)
    }

    /// Like `ask`, for a deletion. The message identifies the model or checkpoint that has the name
    /// now, so that a retry cannot delete a later one with the same name.
    fn remove<T: Clone, U>(
        &self,
        message: T,
        mut call: impl AsyncFnMut(Stub, Request<T>) -> Answer<U>,
    ) -> Result<()> {
        let mut attempts = 0;
        let answer = self.ask(message, async |lead, request| {
            attempts += 1;
            call(lead, request).await
        });
        match answer {
            // An attempt whose answer was lost may have done it.
            Err(error) if error.kind == ErrorKind::NotFound && attempts > 1 => Ok(()),
            answer => answer.map(drop),
        }
    }
}

/// Lets the server tell a retry from a new call.
fn request_id() -> u64 {
    RandomState::new().hash_one(process_id()) | 1
}
