//! The token and the certificates, from the variables that every Stepwell client reads.

use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::{Error, Result};

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The error leaves the path out, since it may be a secret that was put in the wrong variable.
fn file_named_by(name: &str) -> Result<Option<String>> {
    let text = variable(name).map(std::fs::read_to_string).transpose();
    text.map_err(|error| Error::invalid(format!("cannot read the file that {name} names: {error}")))
}

/// Read afresh for each call, so that a token can be replaced.
pub fn authorization() -> Result<Option<AsciiMetadataValue>> {
    let token = match variable("STEPWELL_TOKEN") {
        None => file_named_by("STEPWELL_TOKEN_FILE")?,
        given => given,
    };
    let Some(token) = token else { return Ok(None) };
    let header = format!("Bearer {}", token.trim_start_matches('\u{feff}').trim());
    let mut value = AsciiMetadataValue::try_from(header)
        .map_err(|_| Error::invalid("the token must be one line of ASCII"))?;
    value.set_sensitive(true);
    Ok(Some(value))
}

pub fn tls() -> Result<Option<ClientTlsConfig>> {
    let config = match (file_named_by("STEPWELL_CERT")?, file_named_by("STEPWELL_KEY")?) {
        (Some(cert), Some(key)) => ClientTlsConfig::new().identity(Identity::from_pem(cert, key)),
        (None, None) if variable("STEPWELL_CA").is_none() => return Ok(None),
        (None, None) => ClientTlsConfig::new(),
        _ => return Err(Error::invalid("STEPWELL_CERT and STEPWELL_KEY go together")),
    };
    if variable("STEPWELL_CA").is_none_or(|ca| ca == "system") {
        return Ok(Some(config.with_native_roots()));
    }
    Ok(file_named_by("STEPWELL_CA")?.map(|ca| config.ca_certificate(Certificate::from_pem(ca))))
}
