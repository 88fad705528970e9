//! The syntax of BGP's settings. An error says what was expected; the caller adds the flag and the value.

use std::{
    ffi::OsStr,
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use clap::{Arg, Command, builder::TypedValueParser, error::ErrorKind};
use lb_core::model::address::is_unicast;

pub const PORT: u16 = 179;
/// This stands in for a four-byte number where only two bytes fit.
const AS_TRANS: u32 = 23_456;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BgpPeer {
    pub address: SocketAddr,
    pub asn: u32,
    pub password_file: Option<PathBuf>,
    pub source: Option<IpAddr>,
    pub multihop: bool,
}

impl fmt::Display for BgpPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},asn={}", self.address, self.asn)?;
        if let Some(path) = &self.password_file {
            write!(f, ",password-file={}", path.display())?;
        }
        if let Some(source) = self.source {
            write!(f, ",source={source}")?;
        }
        f.write_str(if self.multihop { ",multihop" } else { "" })
    }
}

/// Routers also write a four-byte number as its two halves, with a dot between them.
pub fn asn(text: &str) -> Result<u32, String> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.strip_prefix("as").unwrap_or(&text);
    let half = |half: &str| half.parse::<u16>().ok().map(u32::from);
    let number = match digits.split_once('.') {
        Some((high, low)) => half(high).zip(half(low)).map(|(high, low)| high << 16 | low),
        None => digits.parse().ok(),
    };
    number
        .filter(|number| ![0, AS_TRANS, u32::MAX].contains(number))
        .ok_or_else(|| format!("expected an AS number from 1 to {}, other than {AS_TRANS}", u32::MAX - 1))
}

pub fn router_id(text: &str) -> Result<Ipv4Addr, String> {
    let id = text.trim().parse().ok().filter(|id: &Ipv4Addr| !id.is_unspecified());
    id.ok_or_else(|| "expected the form of an IPv4 address, such as 192.0.2.11".into())
}

fn unicast(ip: IpAddr) -> Result<IpAddr, String> {
    const EXPECTED: &str =
        "expected a unicast address that is not IPv6 link-local; unnumbered BGP needs --announce route";
    Some(ip.to_canonical()).filter(|&ip| is_unicast(ip)).ok_or_else(|| EXPECTED.into())
}

/// clap's own error would quote the value, and one that is wrong may have a password in it.
#[derive(Clone)]
pub struct PeerParser;

impl TypedValueParser for PeerParser {
    type Value = BgpPeer;

    fn parse_ref(&self, command: &Command, _: Option<&Arg>, value: &OsStr) -> Result<BgpPeer, clap::Error> {
        peer(&value.to_string_lossy()).map_err(|why| {
            clap::Error::raw(ErrorKind::ValueValidation, format!("invalid value for '--bgp-peer': {why}\n"))
                .with_cmd(command)
        })
    }
}

pub fn peer(text: &str) -> Result<BgpPeer, String> {
    const EXPECTED: &str =
        "expected ADDR[:PORT],asn=N[,password-file=FILE][,source=ADDR][,multihop], such as 192.0.2.1,asn=64500";
    let ip = |text: &str| text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    let mut parts = text.split(',').map(str::trim);
    let first = parts.next().unwrap_or_default();
    let address = ip(first).map(|ip| SocketAddr::new(ip, PORT)).or_else(|_| first.parse()).map_err(|_| EXPECTED)?;
    let address = SocketAddr::new(unicast(address.ip())?, address.port());
    let mut peer = BgpPeer { address, asn: 0, password_file: None, source: None, multihop: false };
    let mut seen = Vec::new();
    for part in parts {
        let (key, value) = part.split_once('=').map_or((part, None), |(key, value)| (key, Some(value.trim())));
        let key = key.trim().to_ascii_lowercase();
        match (key.as_str(), value) {
            _ if seen.contains(&key) => return Err(format!("expected {key} only once")),
            ("asn", Some(number)) => peer.asn = asn(number)?,
            ("password-file", Some(path)) if !path.is_empty() => peer.password_file = Some(path.into()),
            ("password", _) => return Err("expected password-file=FILE, since anyone can read a command line".into()),
            ("source", Some(source)) => peer.source = Some(unicast(ip(source).map_err(|_| EXPECTED)?)?),
            ("multihop", None | Some("true" | "false")) => peer.multihop = value != Some("false"),
            _ => return Err(EXPECTED.into()),
        }
        seen.push(key);
    }
    if peer.source.is_some_and(|source| source.is_ipv4() != address.is_ipv4()) {
        return Err("expected a source of the router's own family".into());
    }
    if peer.asn == 0 || address.port() == 0 { Err(EXPECTED.into()) } else { Ok(peer) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_read_as_people_write_it_and_prints_as_it_is_read() {
        for (text, expected) in [
            ("192.0.2.1,asn=64500", "192.0.2.1:179,asn=64500"),
            (" 2001:DB8::1 , ASN = AS1.10, multihop=false", "[2001:db8::1]:179,asn=65546"),
            (
                "[2001:db8::1]:1790,multihop,source=[2001:db8::2],password-file=/a B,asn=4200000000",
                "[2001:db8::1]:1790,asn=4200000000,password-file=/a B,source=2001:db8::2,multihop",
            ),
        ] {
            assert_eq!(peer(text).unwrap().to_string(), expected);
            assert_eq!(peer(expected), peer(text));
        }
    }

    #[test]
    fn a_bad_peer_says_what_was_expected() {
        for (text, expected) in [
            ("192.0.2.1", "asn=N"),
            ("router,asn=1", "ADDR[:PORT]"),
            ("192.0.2.1:0,asn=1", "ADDR[:PORT]"),
            ("192.0.2.1,asn=0", "an AS number"),
            ("192.0.2.1,asn=1.65536", "an AS number"),
            ("192.0.2.1,asn=1,asn=2", "asn only once"),
            ("192.0.2.1,asn=1,password=x", "password-file=FILE, since"),
            ("192.0.2.1,asn=1,source=2001:db8::2", "own family"),
            ("fe80::1,asn=1", "--announce route"),
        ] {
            assert!(peer(text).unwrap_err().contains(expected), "{text}");
        }
    }
}
