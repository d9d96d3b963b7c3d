//! Keeping a worker live while it computes.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::v1::HeartbeatRequest;
use crate::v1::mode::Kind;
use crate::v1::open_response::Opened;
use crate::{Client, Error, ErrorKind};

const BEATS_PER_LEASE: u32 = 4;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

/// Beats until it is dropped. It ignores errors, since the worker's next call meets them too.
pub struct Heartbeat(JoinHandle<()>);

impl Heartbeat {
    /// None in Sync, which has no leases.
    pub fn start(client: &Client, seat: &Opened) -> Option<Self> {
        let seconds = match seat.mode.as_ref()?.kind.as_ref()? {
            Kind::Sync(_) => return None,
            Kind::Elastic(mode) => mode.lease,
            Kind::Asynchronous(mode) => mode.lease,
        };
        let lease = Duration::try_from_secs_f64(seconds).ok()?;
        let beat = HeartbeatRequest { session: seat.session.clone() };
        let channels = client.channels.clone();
        Some(Self(client.runtime.spawn(async move {
            let mut ticks = interval(SHORTEST_PERIOD.max(lease / BEATS_PER_LEASE));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let Ok(request) = channels.request(0, beat.clone()) else { continue };
                let answer = timeout(lease, channels.stub(0).heartbeat(request)).await;
                let failure = answer.ok().and_then(Result::err).map(Error::from);
                if failure.is_some_and(|error| error.kind == ErrorKind::Unavailable) {
                    channels.remake();
                }
            }
        })))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.0.abort();
    }
}
