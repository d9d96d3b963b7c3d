//! Connecting, and riding out a restart or a failover.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};

use crate::channel::Stub;
use crate::credentials::variable;
use crate::routes::Routes;
use crate::{Error, ErrorKind, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct ConnectOptions {
    /// HOST:PORT of the server, or of any server of a cluster, or several with commas between, of
    /// which one must answer. By default `STEPWELL_ADDRESS`.
    pub address: String,
    /// How long a call may wait for other workers, or for a server to come back.
    pub timeout: Duration,
    pub connect_timeout: Duration,
    /// Lets a token travel without TLS to another host. So does `STEPWELL_INSECURE`.
    pub insecure: bool,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            address: variable("STEPWELL_ADDRESS").unwrap_or_else(|| "127.0.0.1:7450".into()),
            timeout: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(3),
            insecure: false,
        }
    }
}

/// What a call is waiting for, to say so if it times out.
pub(crate) type Awaited = RefCell<String>;

pub(crate) type Answer<T> = std::result::Result<Response<T>, Status>;

/// A connection to every shard. Clones share it, and any thread may use one.
#[derive(Clone)]
pub struct Client {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) routes: Routes,
    timeout: Duration,
}

impl Client {
    /// `Unavailable` if no server answers in time.
    pub fn connect(options: ConnectOptions) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime =
            runtime.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
        let routes = runtime.block_on(discover(&options))?;
        Ok(Self { runtime: Arc::new(runtime), routes, timeout: options.timeout })
    }

    pub(crate) fn shards(&self) -> usize {
        self.routes.shards()
    }

    pub(crate) fn stub(&self, shard: usize) -> Result<Stub> {
        self.routes.stub(shard)
    }

    pub(crate) fn request<T>(&self, shard: usize, message: T) -> Result<Request<T>> {
        self.routes.request(shard, message)
    }

    /// Makes a call of the lead, as `retry` does.
    pub(crate) fn ask<T: Clone, U>(
        &self,
        message: T,
        mut call: impl AsyncFnMut(Stub, Request<T>) -> Answer<U>,
    ) -> Result<U> {
        self.retry(async |_| {
            Ok(call(self.stub(0)?, self.request(0, message.clone())?).await?.into_inner())
        })
    }

    /// Repeats `attempt` for as long as a server is unavailable and there is time. An attempt that
    /// runs out of time, or whose server is replaced, is dropped wherever it stands.
    pub(crate) fn retry<T>(
        &self,
        mut attempt: impl AsyncFnMut(&Awaited) -> Result<T>,
    ) -> Result<T> {
        let awaited = Awaited::default();
        let attempts = persist(
            &self.routes,
            &awaited,
            || self.routes.addresses().join(", "),
            async || self.routes.unless_moved(attempt(&awaited)).await,
        );
        let outcome = self.runtime.block_on(async { timeout(self.timeout, attempts).await });
        outcome.unwrap_or_else(|_| Err(out_of_time(ErrorKind::Timeout, self.timeout, &awaited)))
    }
}

/// Repeats `attempt` for as long as it is `Unavailable`. `servers` names those that it calls.
async fn persist<T>(
    routes: &Routes,
    awaited: &Awaited,
    servers: impl Fn() -> String,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let answer = || format!("the server at {} to answer", servers());
    awaited.replace(answer());
    let mut pause = SHORTEST_PAUSE;
    loop {
        let error = match attempt().await {
            Err(error) if error.kind == ErrorKind::Unavailable => error,
            settled => {
                if pause > SHORTEST_PAUSE {
                    routes.note_recovery();
                }
                return settled;
            }
        };
        awaited.replace(format!("{} ({error})", answer()));
        routes.note_failure();
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

fn out_of_time(kind: ErrorKind, waited: Duration, awaited: &Awaited) -> Error {
    Error::new(kind, format!("waited {waited:?} for {}", awaited.borrow()))
}

/// Asks all the given servers at once, until an answer shows a way to every shard.
async fn discover(options: &ConnectOptions) -> Result<Routes> {
    let given: Vec<_> = options.address.split(',').map(str::trim).collect();
    let routes = Routes::new(&given, options.insecure)?;
    let awaited = Awaited::default();
    let ask = async |address| {
        persist(&routes, &awaited, || options.address.clone(), async || routes.ask(address).await)
            .await?;
        routes.check()
    };
    let mut refusal = None;
    let first_usable = async {
        let mut answers: FuturesUnordered<_> = given.iter().copied().map(&ask).collect();
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(()) => return true,
                Err(error) => refusal = Some(error),
            }
        }
        false
    };
    if timeout(options.connect_timeout, first_usable).await != Ok(true) {
        let silence = out_of_time(ErrorKind::Unavailable, options.connect_timeout, &awaited);
        return Err(refusal.unwrap_or(silence));
    }
    routes.look_for_primaries();
    Ok(routes)
}
