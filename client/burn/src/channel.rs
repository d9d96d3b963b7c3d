//! The channel to one server.

use std::time::{Duration, Instant};

use tonic::Request;
use tonic::transport::{self, Endpoint};

use crate::v1::parameter_server_client::ParameterServerClient;
use crate::{Error, Result, credentials};

const MAX_MESSAGE_BYTES: usize = 32 << 20;
const KEEPALIVE: Duration = Duration::from_secs(20);
const REMAKE_EVERY: Duration = Duration::from_secs(1);

pub(crate) type Stub = ParameterServerClient<transport::Channel>;

/// Connects when it is first used. Making and remaking it need a runtime's context.
pub(crate) struct Channel {
    address: String,
    insecure: bool,
    transport: Result<transport::Channel>,
    made_at: Instant,
}

impl Channel {
    pub fn new(address: &str, insecure: bool) -> Self {
        let transport = new_transport(address, insecure);
        Self { address: address.into(), insecure, transport, made_at: Instant::now() }
    }

    /// `InvalidArgument` if the address is malformed, or the token may not go there.
    pub fn stub(&self) -> Result<Stub> {
        Ok(Stub::new(self.transport.clone()?).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }

    /// Looks the name up and reads the certificates again, at most once a second.
    pub fn remake(&mut self) {
        if self.made_at.elapsed() < REMAKE_EVERY {
            return;
        }
        self.made_at = Instant::now();
        // A file that is being replaced may be unusable for now. The old transport then stays.
        if let Ok(transport) = new_transport(&self.address, self.insecure) {
            self.transport = Ok(transport);
        }
    }
}

/// A request with the token, if there is one.
pub(crate) fn signed<T>(message: T) -> Result<Request<T>> {
    let mut request = Request::new(message);
    if let Some(token) = credentials::authorization()? {
        request.metadata_mut().insert("authorization", token);
    }
    Ok(request)
}

fn new_transport(address: &str, insecure: bool) -> Result<transport::Channel> {
    let tls = credentials::tls()?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let mut endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
        .ok()
        .filter(|endpoint| endpoint.uri().port().is_some())
        .ok_or_else(|| Error::invalid(format!("the address must be HOST:PORT, not {address:?}")))?
        .connect_timeout(KEEPALIVE)
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    credentials::check_token_is_safe(address, insecure)?;
    if let Some(tls) = tls {
        let unusable = |error| Error::invalid(format!("cannot use the certificates: {error:?}"));
        endpoint = endpoint.tls_config(tls).map_err(unusable)?;
    }
    Ok(endpoint.connect_lazy())
}
