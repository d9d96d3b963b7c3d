//! One attempt at each streaming call, across all the shards.

use std::sync::LazyLock;
use std::time::Instant;

use futures::channel::mpsc::{self, UnboundedSender};
use futures::future::{try_join, try_join_all};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::watch;
use tonic::{Response, Status, Streaming};

use crate::client::Awaited;
use crate::frames::{Array, pack_whole};
use crate::v1::open_response::{Kind, Opened};
use crate::v1::update::Header;
use crate::v1::{OpenRequest, PullRequest, Push, StepRequest, Update, UploadRequest};
use crate::{Client, Error, ErrorKind, Result};

/// The answers of one call, which starts when they are first read.
type Answers<T> = BoxStream<'static, Result<T>>;

fn answers<T: Send + 'static>(
    call: impl Future<Output = std::result::Result<Response<Streaming<T>>, Status>> + Send + 'static,
) -> Answers<T> {
    stream::once(call).map_ok(Response::into_inner).try_flatten().err_into().boxed()
}

async fn next<T>(answers: &mut Answers<T>) -> Result<T> {
    answers
        .try_next()
        .await?
        .ok_or_else(|| Error::new(ErrorKind::Unavailable, "the server ended the call"))
}

/// If the call has ended, its answers say why.
fn send<T>(sender: &UnboundedSender<T>, messages: impl IntoIterator<Item = T>) {
    let _ = messages.into_iter().try_for_each(|message| sender.unbounded_send(message));
}

async fn next_news(updates: &mut Answers<Update>, awaited: &Awaited) -> Result<Update> {
    loop {
        let mut update = next(updates).await?;
        let Some(waiting) = update.waiting.take() else { return Ok(update) };
        awaited.replace(waiting.reason);
    }
}

/// Every shard's part of one step. It is gathered before it is applied, so that a replica never
/// shows two steps.
pub struct WholeUpdate {
    pub header: Header,
    pub frames: Vec<Update>,
}

/// `shards` starts with the lead, from which `first` has been read.
async fn gather(mut first: Update, shards: &mut [Answers<Update>]) -> Result<WholeUpdate> {
    let header = first.header.take().unwrap_or_default();
    let mut first = Some(first);
    let parts = shards.iter_mut().map(|updates| {
        let mut frames = Vec::from_iter(first.take());
        async move {
            while !frames.last().is_some_and(|frame| frame.last) {
                frames.push(next(updates).await?);
            }
            Ok::<_, Error>(frames)
        }
    });
    Ok(WholeUpdate { header, frames: try_join_all(parts).await?.into_iter().flatten().collect() })
}

pub async fn open(
    client: &Client,
    request: &OpenRequest,
    arrays: &[Array],
    awaited: &Awaited,
) -> Result<Opened> {
    let (sender, requests) = mpsc::unbounded();
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let count = START.elapsed().as_nanos() as u64;
    send(&sender, [OpenRequest { count, ..request.clone() }]);
    let (mut stub, requests) = (client.stub(0)?, client.request(0, requests)?);
    let mut responses = answers(async move { stub.open(requests).await });
    loop {
        match next(&mut responses).await?.kind {
            Some(Kind::Opened(opened)) => return Ok(opened),
            Some(Kind::Waiting(waiting)) => {
                send(&sender, waiting.wants_answer.then(OpenRequest::default));
                awaited.replace(waiting.reason);
            }
            Some(Kind::SendValues(_)) => {
                let frames = pack_whole(arrays).into_iter().map(|frame| OpenRequest {
                    slices: frame.slices,
                    data: frame.data.into(),
                    ..Default::default()
                });
                send(&sender, frames);
                sender.close_channel();
            }
            None => {}
        }
    }
}

/// `request` lists `arrays`.
pub async fn upload(client: &Client, request: &UploadRequest, arrays: &[Array]) -> Result<()> {
    let frames = pack_whole(arrays).into_iter().map(|frame| UploadRequest {
        slices: frame.slices,
        data: frame.data.into(),
        ..Default::default()
    });
    let requests = stream::iter(std::iter::once(request.clone()).chain(frames));
    client.stub(0)?.upload(client.request(0, requests)?).await?;
    Ok(())
}

pub async fn pull(
    client: &Client,
    request: &PullRequest,
    awaited: &Awaited,
) -> Result<WholeUpdate> {
    let start = |shard, request| {
        let (mut stub, request) =
            (client.stub(shard)?, client.request::<PullRequest>(shard, request)?);
        Ok::<_, Error>(answers(async move { stub.pull(request).await }))
    };
    let mut shards = vec![start(0, request.clone())?];
    let first = next_news(&mut shards[0], awaited).await?;
    let claim = PullRequest {
        model: request.session.as_ref().map_or(&request.model, |session| &session.model).clone(),
        encoding: request.encoding,
        claim: first.header.as_ref().map(|header| header.claim.clone()).unwrap_or_default(),
        ..Default::default()
    };
    for follower in 1..client.shards() {
        shards.push(start(follower, claim.clone())?);
    }
    gather(first, &mut shards).await
}

/// A push, ready to be sent any number of times.
pub struct PackedPush {
    /// For each shard, its values.
    pub frames: Vec<Vec<StepRequest>>,
    /// What ends them, on every shard.
    pub end: StepRequest,
}

impl PackedPush {
    /// Whether both ask for the same. Scalars do not count.
    pub fn repeats(&self, other: &Self) -> bool {
        let intent = |packed: &Self| Push {
            sequence: 0,
            held: None,
            scalars: Default::default(),
            ..packed.end.push.clone().unwrap_or_default()
        };
        intent(self) == intent(other) && self.frames == other.frames
    }
}

/// A Step stream to each shard. After a failure they must be dropped.
pub struct StepStreams {
    senders: Vec<UnboundedSender<StepRequest>>,
    updates: Vec<Answers<Update>>,
    moves: watch::Receiver<()>,
}

impl StepStreams {
    pub fn new(client: &Client) -> Result<Self> {
        let mut streams =
            Self { senders: Vec::new(), updates: Vec::new(), moves: client.routes.moves() };
        for shard in 0..client.shards() {
            let (sender, requests) = mpsc::unbounded();
            let (mut stub, requests) = (client.stub(shard)?, client.request(shard, requests)?);
            streams.senders.push(sender);
            streams.updates.push(answers(async move { stub.step(requests).await }));
        }
        Ok(streams)
    }

    /// Whether every shard is still where it was when they were made.
    pub fn are_current(&self) -> bool {
        !self.moves.has_changed().unwrap_or(true)
    }

    pub async fn exchange(&mut self, push: &PackedPush, awaited: &Awaited) -> Result<WholeUpdate> {
        for (sender, frames) in self.senders.iter().zip(&push.frames) {
            send(sender, frames.iter().cloned());
        }
        let (to_lead, to_followers) = (&self.senders[0], &self.senders[1..]);
        to_followers.iter().for_each(|sender| send(sender, [push.end.clone()]));

        // The lead may count the push only once every follower has staged its part.
        let (lead, followers) = self.updates.split_at_mut(1);
        let commit = async {
            try_join_all(followers.iter_mut().map(|updates| next_news(updates, awaited))).await?;
            send(to_lead, [push.end.clone()]);
            Ok(())
        };
        let ((), first) = try_join(commit, next_news(&mut lead[0], awaited)).await?;

        let claim = first.header.as_ref().map(|header| header.claim.clone()).unwrap_or_default();
        let claim = StepRequest { claim, ..Default::default() };
        to_followers.iter().for_each(|sender| send(sender, [claim.clone()]));
        gather(first, &mut self.updates).await
    }
}
