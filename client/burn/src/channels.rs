//! The channels to the servers.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tonic::Request;
use tonic::transport::{Channel, Endpoint};

use crate::v1::parameter_server_client::ParameterServerClient;
use crate::{Error, Result, credentials};

const MAX_MESSAGE_BYTES: usize = 32 << 20;
const KEEPALIVE: Duration = Duration::from_secs(20);
const REMAKE_EVERY: Duration = Duration::from_secs(1);

/// One for each shard. Clones share them, and unlike a `Client` may be dropped in a task.
#[derive(Clone, Default)]
pub(crate) struct Channels(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    addresses: Vec<String>,
    channels: Vec<Channel>,
    made_at: Option<Instant>,
}

impl State {
    fn make_channels(&mut self) -> Result<()> {
        self.made_at = Some(Instant::now());
        self.channels =
            self.addresses.iter().map(|address| new_channel(address)).collect::<Result<_>>()?;
        Ok(())
    }
}

impl Channels {
    /// Replaces the channels. Needs a runtime's context.
    pub fn open(&self, addresses: &[String]) -> Result<()> {
        let mut state = self.state();
        state.addresses = addresses.to_vec();
        state.make_channels()
    }

    /// For when the wrong server answers, or none. Looks the names up and reads the certificates
    /// again, at most once a second. Needs a runtime's context.
    pub fn remake(&self) {
        let mut state = self.state();
        if state.made_at.is_none_or(|time| time.elapsed() >= REMAKE_EVERY) {
            // A file that is being replaced may be unusable for now. The old channels then stay.
            let _ = state.make_channels();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn stub(&self, shard: usize) -> ParameterServerClient<Channel> {
        let channel = self.state().channels[shard].clone();
        ParameterServerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn request<T>(&self, shard: usize, message: T) -> Result<Request<T>> {
        let mut request = Request::new(message);
        if let Some(token) = credentials::authorization()? {
            request.metadata_mut().insert("authorization", token);
        }
        if self.state().channels.len() > 1 {
            request.metadata_mut().insert("stepwell-shard", shard.into());
        }
        Ok(request)
    }
}

fn new_channel(address: &str) -> Result<Channel> {
    let tls = credentials::tls()?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
        .ok()
        .filter(|endpoint| endpoint.uri().port().is_some())
        .ok_or_else(|| Error::invalid(format!("the address must be HOST:PORT, not {address:?}")))?
        .connect_timeout(KEEPALIVE)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    if let Some(tls) = tls {
        let unusable = |error| Error::invalid(format!("cannot use the certificates: {error:?}"));
        endpoint = endpoint.tls_config(tls).map_err(unusable)?;
    }
    Ok(endpoint.connect_lazy())
}
