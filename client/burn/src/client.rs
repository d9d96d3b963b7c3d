//! Connecting, and riding out a restart.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use crate::channels::Channels;
use crate::credentials::{check_token_is_safe, variable};
use crate::v1::GetClusterRequest;
use crate::v1::parameter_server_client::ParameterServerClient;
use crate::{Error, ErrorKind, Result};

/// Of the protocol. See `GetClusterResponse`.
const EDITION: u32 = 1;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct ConnectOptions {
    /// HOST:PORT of the server, or of any server of a cluster. By default `STEPWELL_ADDRESS`.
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

pub(crate) type Stub = ParameterServerClient<Channel>;
pub(crate) type Answer<T> = std::result::Result<Response<T>, Status>;

/// A connection to every shard. Clones share it, and any thread may use one.
#[derive(Clone)]
pub struct Client {
    pub(crate) runtime: Arc<Runtime>,
    addresses: Vec<String>,
    pub(crate) channels: Channels,
    timeout: Duration,
}

impl Client {
    /// `Unavailable` if no server answers in time.
    pub fn connect(options: ConnectOptions) -> Result<Self> {
        check_token_is_safe(&options.address, options.insecure)?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let mut client = Self {
            runtime: Arc::new(
                runtime.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?,
            ),
            addresses: vec![options.address],
            channels: Channels::default(),
            timeout: options.connect_timeout,
        };
        client.open_channels()?;
        let layout = client
            .ask(GetClusterRequest {}, async |mut any, request| any.get_cluster(request).await);
        let layout = layout.map_err(|error| match error.kind {
            ErrorKind::Timeout => Error::new(ErrorKind::Unavailable, error.message),
            _ => error,
        })?;
        if layout.edition < EDITION {
            let address = &client.addresses[0];
            let message = format!("the server at {address} is older than this client; upgrade it");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        for address in &layout.addresses {
            check_token_is_safe(address, options.insecure)?;
        }
        if !layout.addresses.is_empty() {
            client.addresses = layout.addresses;
            client.open_channels()?;
        }
        client.timeout = options.timeout;
        Ok(client)
    }

    pub(crate) fn shards(&self) -> usize {
        self.addresses.len()
    }

    pub(crate) fn stub(&self, shard: usize) -> Stub {
        self.channels.stub(shard)
    }

    pub(crate) fn request<T>(&self, shard: usize, message: T) -> Result<Request<T>> {
        self.channels.request(shard, message)
    }

    /// Makes a call of the lead, as `retry` does.
    pub(crate) fn ask<T: Clone, U>(
        &self,
        message: T,
        mut call: impl AsyncFnMut(Stub, Request<T>) -> Answer<U>,
    ) -> Result<U> {
        self.retry(async |_| {
            Ok(call(self.stub(0), self.request(0, message.clone())?).await?.into_inner())
        })
    }

    /// Repeats `attempt` for as long as a server is unavailable and there is time. An attempt that
    /// runs out of time is dropped wherever it stands.
    pub(crate) fn retry<T>(
        &self,
        mut attempt: impl AsyncFnMut(&Awaited) -> Result<T>,
    ) -> Result<T> {
        let answer = format!("the server at {} to answer", self.addresses.join(", "));
        let awaited = Awaited::new(answer.clone());
        let attempts = async {
            let mut pause = Duration::from_millis(10);
            loop {
                let error = match attempt(&awaited).await {
                    Err(error) if error.kind == ErrorKind::Unavailable => error,
                    settled => return settled,
                };
                awaited.replace(format!("{answer} ({error})"));
                self.channels.remake();
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        };
        let outcome =
            self.runtime.block_on(async { tokio::time::timeout(self.timeout, attempts).await });
        outcome.unwrap_or_else(|_| {
            let message = format!("waited {:?} for {}", self.timeout, awaited.borrow());
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }

    fn open_channels(&self) -> Result<()> {
        let _context = self.runtime.enter();
        self.channels.open(&self.addresses)
    }
}
