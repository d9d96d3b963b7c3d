//! Which server has each shard, and following a shard from one primary to the next.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::Request;

use crate::channel::{Channel, Stub, signed};
use crate::v1::get_cluster_response::Copies;
use crate::v1::{GetClusterRequest, GetClusterResponse};
use crate::{Error, ErrorKind, Result};

/// The edition of the protocol that this client needs. See `GetClusterResponse`.
const EDITION: u32 = 1;
/// While a call has waited longer than this, the client asks all the servers for the layout, at
/// this interval.
const LONG_WAIT: Duration = Duration::from_millis(500);
/// However many calls fail, the servers are asked no more often than this.
const GAP_AFTER_FAILURE: Duration = Duration::from_millis(200);
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// A server that no answer has named for this long has been replaced, as spot machines are.
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Clones share their knowledge, and unlike a `Client` may be dropped in a task. Whatever learns of
/// servers or asks them needs a runtime's context.
#[derive(Clone, Default)]
pub(crate) struct Routes {
    state: Arc<Mutex<State>>,
    /// Announces that a shard has a new primary, or another way to it.
    moved: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    insecure: bool,
    servers: HashMap<String, Server>,
    /// Empty until a server has answered.
    shards: Vec<Shard>,
    has_arbiter: bool,
    asked_at: Option<Instant>,
}

struct Server {
    channel: Channel,
    given: bool,
    /// When an answer last listed it, or came from it.
    named_at: Instant,
    /// The shard and the term, if its latest answer said that it is the primary.
    primary_of: Option<(usize, u64)>,
    is_being_asked: bool,
}

#[derive(Clone, PartialEq)]
struct Shard {
    term: u64,
    /// The address that the primary advertises, and the one that calls use. The two differ if the
    /// user gave another address that reaches the same primary.
    advertised: String,
    address: String,
}

impl State {
    fn know(&mut self, address: &str) -> &mut Server {
        let server = self.servers.entry(address.into()).or_insert_with(|| Server {
            channel: Channel::new(address, self.insecure),
            given: false,
            named_at: Instant::now(),
            primary_of: None,
            is_being_asked: false,
        });
        server.named_at = Instant::now();
        server
    }

    fn learn(&mut self, from: &str, answer: &GetClusterResponse) {
        if self.shards.is_empty() {
            let alone = [from.to_owned()];
            for first in if answer.addresses.is_empty() { &alone[..] } else { &answer.addresses } {
                self.know(first);
                self.shards.push(Shard {
                    term: 0,
                    advertised: first.clone(),
                    address: first.clone(),
                });
            }
        }
        if answer.copies.len() != self.shards.len() {
            return;
        }
        self.has_arbiter = true;
        let own = answer.copies.get(answer.shard as usize).filter(|_| answer.is_primary);
        self.know(from).primary_of = own.map(|copies| (answer.shard as usize, copies.term));
        for (index, copies) in answer.copies.iter().enumerate() {
            self.learn_copies(from, index, copies);
        }
        self.servers.retain(|address, server| {
            server.given
                || server.named_at.elapsed() < FORGET_AFTER
                || self.shards.iter().any(|shard| shard.advertised == *address)
        });
    }

    fn learn_copies(&mut self, from: &str, index: usize, copies: &Copies) {
        for standby in &copies.standbys {
            self.know(standby);
        }
        if copies.term == 0 {
            return;
        }
        let mut shard = self.shards[index].clone();
        let primary = self.know(&copies.primary);
        // The primary is believed even if its term is lower, as after a restore with a new record.
        if copies.term > shard.term || (from == shard.address && copies.term != shard.term) {
            // The channel may lead to the machine that had this name before.
            if shard.term > 0 && from != copies.primary {
                primary.channel.remake();
            }
            (shard.term, shard.advertised) = (copies.term, copies.primary.clone());
        }
        let dialled = self
            .servers
            .iter()
            .filter(|(_, server)| server.given && server.primary_of == Some((index, shard.term)))
            .map(|(address, _)| address);
        shard.address = dialled.min().unwrap_or(&shard.advertised).clone();
        self.shards[index] = shard;
    }
}

impl Routes {
    /// `InvalidArgument` if an address is malformed, or the token may not go there.
    pub fn new(given: &[&str], insecure: bool) -> Result<Self> {
        let mut state = State { insecure, ..Default::default() };
        for address in given {
            let server = state.know(address);
            server.given = true;
            server.channel.stub()?;
        }
        Ok(Self { state: Arc::new(Mutex::new(state)), ..Default::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn shards(&self) -> usize {
        self.state().shards.len()
    }

    /// Where each shard's calls go at present.
    pub fn addresses(&self) -> Vec<String> {
        self.state().shards.iter().map(|shard| shard.address.clone()).collect()
    }

    /// `InvalidArgument` unless every shard can be called.
    pub fn check(&self) -> Result<()> {
        (0..self.shards()).try_for_each(|shard| self.find(shard).map(drop))
    }

    fn find(&self, shard: usize) -> Result<Stub> {
        let state = self.state();
        state.servers[&state.shards[shard].address].channel.stub()
    }

    /// If the primary's address cannot be used, this is `Unavailable` and not a refusal: a push may
    /// be in doubt, and another address may lead to the same primary.
    pub fn stub(&self, shard: usize) -> Result<Stub> {
        self.find(shard).map_err(|error| Error { kind: ErrorKind::Unavailable, ..error })
    }

    pub fn request<T>(&self, shard: usize, message: T) -> Result<Request<T>> {
        let mut request = signed(message)?;
        if self.shards() > 1 {
            request.metadata_mut().insert("stepwell-shard", shard.into());
        }
        Ok(request)
    }

    /// Shows a change once any shard has moved.
    pub fn moves(&self) -> watch::Receiver<()> {
        self.moved.subscribe()
    }

    /// Runs `call`, and looks for new primaries while it takes long. If a shard moves, `call` is
    /// dropped wherever it stands, and this is `Unavailable`.
    pub async fn unless_moved<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        if !self.state().has_arbiter {
            return call.await;
        }
        let mut moves = self.moves();
        let moved = async {
            while timeout(LONG_WAIT, moves.changed()).await.is_err() {
                // A little less, so that the timer's rounding cannot make it skip a turn.
                self.ask_all(LONG_WAIT * 9 / 10);
            }
        };
        match select(pin!(call), pin!(moved)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(_) => {
                Err(Error::new(ErrorKind::Unavailable, "another copy has become the primary"))
            }
        }
    }

    /// Call it when the wrong server answers, or none. Does not wait.
    pub fn note_failure(&self) {
        self.state().servers.values_mut().for_each(|server| server.channel.remake());
        self.ask_all(GAP_AFTER_FAILURE);
    }

    /// For a call that succeeded after failing. Servers that had no arbiter may have restarted with
    /// one, which this finds out. Does not wait.
    pub fn note_recovery(&self) {
        if !self.state().has_arbiter {
            self.ask_all(Duration::ZERO);
        }
    }

    /// Asks one server for the layout, and learns from its answer.
    pub async fn ask(&self, address: &str) -> Result<()> {
        let stub = self.state().servers.get(address).map(|server| server.channel.stub());
        let Some(stub) = stub else { return Ok(()) };
        let answer = stub?.get_cluster(signed(GetClusterRequest {})?).await?.into_inner();
        if answer.edition < EDITION {
            let message = format!("the server at {address} is older than this client; upgrade it");
            return Err(Error::invalid(message));
        }
        let mut state = self.state();
        let before = state.shards.clone();
        state.learn(address, &answer);
        if state.shards != before {
            self.moved.send_replace(());
        }
        Ok(())
    }

    /// If the servers have an arbiter, asks them all in the background.
    pub fn look_for_primaries(&self) {
        if self.state().has_arbiter {
            self.ask_all(Duration::ZERO);
        }
    }

    /// Does nothing if they were asked less than `gap` ago.
    fn ask_all(&self, gap: Duration) {
        let state = &mut *self.state();
        let Some(lead) = state.shards.first() else { return };
        if state.asked_at.is_some_and(|time| time.elapsed() < gap) {
            return;
        }
        state.asked_at = Some(Instant::now());
        for (address, server) in &mut state.servers {
            // Any one server can tell whether they now have an arbiter.
            if (state.has_arbiter || *address == lead.address) && !server.is_being_asked {
                server.is_being_asked = true;
                tokio::spawn(self.clone().ask_in_background(address.clone()));
            }
        }
    }

    async fn ask_in_background(self, address: String) {
        let answered = matches!(timeout(ANSWER_TIME, self.ask(&address)).await, Ok(Ok(())));
        if let Some(server) = self.state().servers.get_mut(&address) {
            server.is_being_asked = false;
            if !answered {
                server.channel.remake();
            }
        }
    }
}
