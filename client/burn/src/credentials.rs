//! The token and the certificates, from the variables that every Stepwell client reads.

use std::net::IpAddr;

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
    let decode = |bytes: Vec<u8>| encoding_rs::UTF_8.decode(&bytes).0.into_owned();
    let text = variable(name).map(|path| std::fs::read(path).map(decode)).transpose();
    text.map_err(|error| Error::invalid(format!("cannot read the file that {name} names: {error}")))
}

/// Read afresh for each call, so that a token can be replaced.
pub fn authorization() -> Result<Option<AsciiMetadataValue>> {
    let token = match variable("STEPWELL_TOKEN") {
        None => file_named_by("STEPWELL_TOKEN_FILE")?,
        given => given,
    };
    let Some(token) = token else { return Ok(None) };
    let header = format!("Bearer {}", token.trim());
    let mut value = AsciiMetadataValue::try_from(header)
        .map_err(|_| Error::invalid("the token must be one line of ASCII"))?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// Whether HOST:PORT names this host, without resolving the name.
fn is_loopback(address: &str) -> bool {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    host.eq_ignore_ascii_case("localhost")
        || bare.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified())
}

/// Refuses to send a token unencrypted to `address` on another host, unless `insecure` allows it.
pub fn check_token_is_safe(address: &str, insecure: bool) -> Result<()> {
    let leave = variable("STEPWELL_INSECURE").unwrap_or_default().to_ascii_lowercase();
    let insecure = insecure || ["1", "true", "yes"].contains(&leave.as_str());
    if insecure || is_loopback(address) || authorization()?.is_none() || tls()?.is_some() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the token would travel in clear to {address}; set STEPWELL_CA to use TLS, or \
         STEPWELL_INSECURE=1 if the network is trusted"
    )))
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

#[cfg(test)]
mod tests {
    use super::is_loopback;

    #[test]
    fn only_this_hosts_own_names_are_loopback() {
        for host in ["127.0.0.1", "127.9.8.7", "localhost", "[::1]", "0.0.0.0", "[::]"] {
            assert!(is_loopback(&format!("{host}:7450")), "{host}");
        }
        for host in ["127.0.0.1.invalid", "localhost.invalid", "192.0.2.1", "[2001:db8::1]"] {
            assert!(!is_loopback(&format!("{host}:7450")), "{host}");
        }
    }
}
