//! A worker's seat in a job.

use crate::frames::{Array, pack};
use crate::heartbeat::Heartbeat;
use crate::replica::Replica;
use crate::streams::{self, PackedPush, StepStreams};
use crate::v1::mode::Kind;
use crate::v1::open_response::Opened;
use crate::v1::{self, DType, Encoding, Hyperparameters, Outcome, Push, StepRequest};
use crate::{Client, Error, ErrorKind, OpenOptions, Result};

/// One worker of one model. Dropping it keeps the worker's seat, as a crash does: outside
/// Sync, until its lease runs out.
pub struct Model {
    // Declared before `client`, so that they are dropped while its runtime still exists.
    streams: Option<StepStreams>,
    heartbeat: Option<Heartbeat>,
    client: Client,
    seat: Opened,
    gradient_wire: DType,
    encoding: Encoding,
    replica: Replica,
    sequence: u64,
    in_doubt: Option<PackedPush>,
    closed: bool,
}

impl Model {
    /// Resumes the model, or creates it from `arrays`, which in Sync waits for all the workers.
    pub fn open(
        client: &Client,
        name: &str,
        arrays: &[Array],
        hyperparameters: Option<Hyperparameters>,
        options: OpenOptions,
    ) -> Result<Self> {
        let (gradient_wire, parameter_wire) = options.wire.dtypes();
        let request = v1::OpenRequest {
            model: name.into(),
            tensors: arrays.iter().map(Array::spec).collect::<Result<_>>()?,
            ..options.request(hyperparameters)?
        };
        let seat =
            client.retry(async |awaited| streams::open(client, &request, arrays, awaited).await)?;
        let mut model = Self {
            streams: None,
            heartbeat: Some(Heartbeat::start(client, &seat)),
            client: client.clone(),
            seat,
            gradient_wire,
            encoding: Encoding { wire: parameter_wire.into(), ..Default::default() },
            replica: Replica::default(),
            sequence: 0,
            in_doubt: None,
            closed: false,
        };
        model.pull()?;
        Ok(model)
    }

    /// The parameters and buffers, all of one step.
    pub fn arrays(&self) -> &[Array] {
        &self.replica.arrays
    }

    pub fn get(&self, name: &str) -> Option<&Array> {
        self.replica.get(name)
    }

    pub fn global_step(&self) -> u64 {
        self.replica.held.unwrap_or_default().step
    }

    /// Changes when the model is restored or rolled back.
    pub fn generation(&self) -> u64 {
        self.session().generation
    }

    pub fn worker(&self) -> String {
        self.session().worker
    }

    /// For checkpoints and readers.
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn session(&self) -> v1::Session {
        self.seat.session.clone().unwrap_or_default()
    }

    pub fn resumed(&self) -> bool {
        self.seat.resumed
    }

    /// From this worker's last committed push that had one.
    pub fn cursor(&self) -> Option<&[u8]> {
        self.seat.cursor.as_deref()
    }

    /// The hyperparameters that apply to a push that has none of its own.
    pub fn hyperparameters(&self) -> Hyperparameters {
        self.seat.hyperparameters.clone().unwrap_or_default()
    }

    /// Pushes gradients and buffers, and waits for the round. This fills in the `sequence`, `held`
    /// and `encoding` of `push`. A push that is turned away is not `applied`: its cursor is not
    /// kept, and the arrays are brought up to date all the same.
    ///
    /// After `Timeout` or `PermissionDenied` the push is in doubt, and the next call settles it.
    /// Repeating the push returns its outcome, and applies it once; any other push is
    /// `InvalidArgument`, and is not sent. After [`Self::pull`], every push is a new one.
    pub fn step(&mut self, arrays: &[Array], push: Push) -> Result<Outcome> {
        self.step_with_values(arrays, &[], push)
    }

    /// As [`Self::step`], and gives parameters and buffers the new `values` just before the step,
    /// atomically with it. They travel exactly, whatever the wire. In Sync, workers that set a
    /// parameter must set it alike. Elsewhere a stale push that sets one is turned away.
    pub fn step_with_values(
        &mut self,
        arrays: &[Array],
        values: &[Array],
        push: Push,
    ) -> Result<Outcome> {
        self.check_open()?;
        let push = self.pack_push(arrays, values, push);
        let Some(earlier) = self.in_doubt.take() else {
            self.sequence += 1;
            return self.carry_through(push?);
        };
        let repeats = push.is_ok_and(|push| push.repeats(&earlier));
        let outcome = self.carry_through(earlier)?;
        if repeats {
            return Ok(outcome);
        }
        Err(self.blame(Error::invalid(format!(
            "an earlier push was in doubt, and is now settled at step {}; this one differs and \
             was not sent, so go on from the current parameters",
            outcome.step
        ))))
    }

    /// Packs a push under the next sequence number.
    fn pack_push(&self, arrays: &[Array], values: &[Array], mut push: Push) -> Result<PackedPush> {
        let indexes_of = |list: &[Array]| {
            let indexes: Result<Vec<_>> =
                list.iter().map(|array| self.replica.index_of(array)).collect();
            indexes.map_err(|error| self.blame(error))
        };
        let (indexes, set_indexes) = (indexes_of(arrays)?, indexes_of(values)?);
        let frames_for = |shard| {
            let pack_list = |indexes: &[usize], list: &[Array], wire| {
                let part = |(&index, array)| (index, array, self.replica.part(index, shard));
                let mut parts: Vec<_> = indexes.iter().zip(list).map(part).collect();
                // So that the same arrays make the same frames, in whatever order they come.
                parts.sort_by_key(|(index, ..)| *index);
                pack(parts, wire)
            };
            let mut frames = pack_list(&indexes, arrays, self.gradient_wire);
            if !values.is_empty() {
                for mut frame in pack_list(&set_indexes, values, DType::DtypeF32) {
                    frame.slices.iter_mut().for_each(|slice| slice.sets = true);
                    frames.push(frame);
                }
            }
            let frames = frames.into_iter().map(|frame| StepRequest {
                slices: frame.slices,
                data: frame.data.into(),
                ..Default::default()
            });
            // With no data, so that a server that is short of memory can make the rest wait.
            let first = StepRequest { session: self.seat.session.clone(), ..Default::default() };
            std::iter::once(first).chain(frames).collect()
        };
        let frames = (0..self.client.shards()).map(frames_for).collect();
        // The server then refuses a round whose workers opened the model with different options.
        if !push.overrides.is_empty() && self.is_sync() {
            push.hyperparameters.get_or_insert_with(|| self.hyperparameters());
        }
        (push.sequence, push.held, push.encoding) =
            (self.sequence + 1, self.replica.held, Some(self.encoding));
        Ok(PackedPush { frames, end: StepRequest { push: Some(push), ..Default::default() } })
    }

    /// Grows the model, and catches up with it. A tensor that it already has is kept, so every
    /// worker may add it. The first to do so sets its value: for a reproducible job, give them all
    /// the same.
    pub fn add(&mut self, arrays: &[Array]) -> Result<()> {
        self.begin()?;
        let specs: Result<_> = arrays.iter().map(Array::spec).collect();
        let request = v1::UploadRequest {
            session: self.seat.session.clone(),
            tensors: specs.map_err(|error| self.blame(error))?,
            ..Default::default()
        };
        if !arrays.is_empty() {
            self.client.retry(async |_| streams::upload(&self.client, &request, arrays).await)?;
        }
        self.pull()
    }

    /// Catches up with the server.
    pub fn pull(&mut self) -> Result<()> {
        self.begin()?;
        let request = v1::PullRequest {
            session: self.seat.session.clone(),
            held: self.replica.held,
            encoding: Some(self.encoding),
            ..Default::default()
        };
        let update = self
            .client
            .retry(async |awaited| streams::pull(&self.client, &request, awaited).await)?;
        self.replica.apply(&update)
    }

    /// Says that this worker has finished, so that rounds stop waiting for it.
    pub fn close(&mut self) -> Result<()> {
        if self.closed {
            return Ok(());
        }
        self.begin()?;
        self.streams = None;
        let request = v1::CloseRequest { session: self.seat.session.clone() };
        self.client.ask(request, async |mut lead, request| lead.close(request).await)?;
        self.heartbeat = None;
        self.closed = true;
        Ok(())
    }

    fn is_sync(&self) -> bool {
        matches!(self.seat.mode, Some(v1::Mode { kind: Some(Kind::Sync(_)) }))
    }

    fn check_open(&self) -> Result<()> {
        if self.closed {
            return Err(self.blame(Error::invalid("the model is closed; open it again")));
        }
        Ok(())
    }

    fn begin(&mut self) -> Result<()> {
        self.check_open()?;
        self.in_doubt.take().map_or(Ok(()), |push| self.carry_through(push).map(drop))
    }

    fn carry_through(&mut self, push: PackedPush) -> Result<Outcome> {
        let exchanged = self.client.retry(async |awaited| {
            let kept = self.streams.take().filter(StepStreams::are_current);
            let mut streams = kept.map_or_else(|| StepStreams::new(&self.client), Ok)?;
            let update = streams.exchange(&push, awaited).await?;
            self.streams = Some(streams);
            Ok(update)
        });
        let update = match exchanged {
            Err(error)
                if matches!(error.kind, ErrorKind::Timeout | ErrorKind::PermissionDenied) =>
            {
                self.in_doubt = Some(push);
                return Err(self.blame(error));
            }
            settled => settled?,
        };
        self.replica.apply(&update)?;
        let outcome = update.header.outcome.unwrap_or_default();
        let committed = push.end.push.filter(|push| outcome.applied || push.skip);
        if let Some(cursor) = committed.and_then(|push| push.cursor) {
            self.seat.cursor = Some(cursor);
        }
        Ok(outcome)
    }

    /// The server names the model and the worker in its errors, and the client does the same.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let v1::Session { model, worker, .. } = self.session();
        Error { message: format!("model {model:?}, worker {worker:?}: {error}"), ..error }
    }
}
