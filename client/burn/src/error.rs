use std::error::Error as _;
use std::fmt;

use tonic::{Code, Status};

pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, under the names that every Stepwell client uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    InvalidArgument,
    /// A NaN or an infinity. The push was refused whole, and the round is still open.
    NonFinite,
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
    /// A push that timed out is in doubt, and the next call settles it.
    Timeout,
    Internal,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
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
        let kind = match status.code() {
            Code::InvalidArgument => ErrorKind::InvalidArgument,
            Code::OutOfRange => ErrorKind::NonFinite,
            Code::NotFound => ErrorKind::NotFound,
            Code::AlreadyExists => ErrorKind::AlreadyExists,
            Code::ResourceExhausted => ErrorKind::ResourceExhausted,
            Code::PermissionDenied | Code::Unauthenticated => ErrorKind::PermissionDenied,
            Code::FailedPrecondition => ErrorKind::Fenced,
            Code::Aborted => ErrorKind::RolledBack,
            Code::DataLoss => ErrorKind::StateLost,
            Code::Unavailable | Code::Cancelled => ErrorKind::Unavailable,
            // What tonic makes of a server that dies in the middle of a message.
            Code::Internal if status.message().starts_with("Unexpected EOF") => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Internal,
        };
        Self::new(kind, status.message())
    }
}
