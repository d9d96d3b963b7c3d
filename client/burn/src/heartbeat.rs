//! Showing the server that a worker is alive while it computes.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::routes::Routes;
use crate::v1::HeartbeatRequest;
use crate::v1::open_response::Opened;
use crate::{Client, Error, ErrorKind, Result};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
/// The server answers within ten seconds, unless it has frozen.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Beats until it is dropped. It reports no errors, since the worker's next call meets them too.
pub struct Heartbeat(JoinHandle<()>);

impl Heartbeat {
    pub fn start(client: &Client, seat: &Opened) -> Self {
        let request = HeartbeatRequest { session: seat.session.clone(), hold: true };
        let routes = client.routes.clone();
        Self(client.runtime.spawn(async move {
            loop {
                let beating = routes.unless_moved(beat(&routes, request.clone()));
                match timeout(LONGEST_WAIT, beating).await {
                    Ok(Ok(true)) | Ok(Err(Error { kind: ErrorKind::NotFound, .. })) => return,
                    Ok(Ok(false)) => {}
                    _ => {
                        routes.note_failure();
                        sleep(PAUSE_AFTER_FAILURE).await;
                    }
                }
            }
        }))
    }
}

/// Returns whether the session has ended.
async fn beat(routes: &Routes, request: HeartbeatRequest) -> Result<bool> {
    Ok(routes.stub(0)?.heartbeat(routes.request(0, request)?).await?.into_inner().ended)
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.0.abort();
    }
}
