use std::error::Error as _;
use std::fmt;

use prost::Message;
use tonic::{Code, Status};

use crate::v1::ErrorDetail;
use crate::v1::error_detail::Reason;

/// Where a call's trailing metadata has an `ErrorDetail`.
const DETAIL_KEY: &str = "stepwell-error-bin";

pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, under the names that every Stepwell client uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    InvalidArgument,
    /// A NaN or an infinity. The push was refused whole, and the round is still open.
    NonFinite,
    /// A step has left a value that is not finite. No push is taken until the model is restored.
    Diverged,
    NotFound,
    AlreadyExists,
    ResourceExhausted,
    PermissionDenied,
    /// The worker has opened the model again elsewhere. Final.
    Fenced,
    /// The model is in a new generation. Open it again.
    RolledBack,
    /// The server has less than it acknowledged.
    StateLost,
    Unavailable,
    /// A push that timed out is in doubt, until it is repeated or the model is pulled.
    Timeout,
    Internal,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Error {
    pub kind: ErrorKind,
    /// For people. Its wording may change.
    pub message: String,
    /// Narrows `kind`, for programs. Empty unless the server sent one.
    pub detail: ErrorDetail,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), detail: ErrorDetail::default() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        // Only a status that the transport made up has a source, and its code means little.
        if let Some(root) = std::iter::successors(status.source(), |&error| error.source()).last() {
            return Self::new(ErrorKind::Unavailable, root.to_string());
        }
        let detail = detail_of(&status).unwrap_or_default();
        let kind = match status.code() {
            _ if detail.reason() == Reason::Diverged => ErrorKind::Diverged,
            Code::InvalidArgument => ErrorKind::InvalidArgument,
            Code::OutOfRange => ErrorKind::NonFinite,
            Code::NotFound => ErrorKind::NotFound,
            Code::AlreadyExists => ErrorKind::AlreadyExists,
            Code::ResourceExhausted => ErrorKind::ResourceExhausted,
            Code::PermissionDenied | Code::Unauthenticated => ErrorKind::PermissionDenied,
            Code::FailedPrecondition => ErrorKind::Fenced,
            Code::Aborted => ErrorKind::RolledBack,
            Code::DataLoss => ErrorKind::StateLost,
            // The server has no use for the last three. They are what tonic makes of a broken
            // connection, such as one that ends in the middle of a message.
            Code::Unavailable | Code::Cancelled | Code::Unknown | Code::Internal => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Internal,
        };
        Self { detail, ..Self::new(kind, status.message()) }
    }
}

fn detail_of(status: &Status) -> Option<ErrorDetail> {
    ErrorDetail::decode(status.metadata().get_bin(DETAIL_KEY)?.to_bytes().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use tonic::metadata::MetadataValue;

    use super::*;

    #[test]
    fn the_reason_comes_from_the_metadata_and_not_from_the_message() {
        let mut status = Status::unavailable("wrong server");
        assert_eq!(Error::from(status.clone()).detail.reason(), Reason::Unspecified);

        let detail = ErrorDetail { reason: Reason::WrongServer.into(), ..Default::default() };
        status
            .metadata_mut()
            .insert_bin(DETAIL_KEY, MetadataValue::from_bytes(&detail.encode_to_vec()));
        assert_eq!(Error::from(status).detail, detail);
    }
}
