//! The syntax of each kind of setting. An error says what was expected; the caller adds the flag and the value.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use lb_core::model::{Seed, address::is_unicast};

const DEFAULT_PORT: u16 = 6443;

/// One value of `--intercept`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InterceptTarget {
    /// Whatever kubelet and kube-proxy dial, and the server of the kubeconfig or else of `kube-public/cluster-info`.
    Auto,
    Given(Seed),
}

impl InterceptTarget {
    pub fn given(&self) -> Option<&Seed> {
        if let Self::Given(seed) = self { Some(seed) } else { None }
    }
}

impl fmt::Display for InterceptTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Given(seed) => seed.fmt(f),
        }
    }
}

pub fn endpoint(text: &str) -> Result<InterceptTarget, String> {
    const EXPECTED: &str = "expected auto or HOST[:PORT], such as api.example.com:6443";
    let text = text.trim().to_ascii_lowercase();
    match text.as_str() {
        "auto" => Ok(InterceptTarget::Auto),
        // These would pass for the names of hosts.
        "true" | "false" | "on" | "off" | "yes" | "no" | "none" => Err(EXPECTED.into()),
        _ => seed(&text)
            .map(InterceptTarget::Given)
            .map_err(|error| error.replace("expected HOST", "expected auto or HOST")),
    }
}

/// The host and port of a kubeconfig's `server`.
pub fn server(url: &str) -> Option<Seed> {
    let url: hyper::Uri = url.trim().parse().ok()?;
    let authority = url.authority()?;
    seed(&if authority.as_str() == authority.host() { format!("{authority}:443") } else { authority.to_string() }).ok()
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| "expected a port from 1 to 65535".into())
}

pub fn seed(text: &str) -> Result<Seed, String> {
    const EXPECTED: &str = "expected HOST[:PORT], such as 192.0.2.11, cp1.example.com:6443 or [2001:db8::11]:6443";
    let text = text.trim().to_ascii_lowercase();
    // A URL is copied from a kubeconfig, where one without a port means 443.
    let (text, default_port) = text.strip_prefix("https://").map_or((text.as_str(), DEFAULT_PORT), |rest| (rest, 443));
    let text = text.strip_suffix('/').unwrap_or(text);
    let bare = |host: &str| host.strip_prefix('[').and_then(|h| h.strip_suffix(']')).unwrap_or(host).to_owned();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, digits)) if bare(text).parse::<IpAddr>().is_err() && !text.contains('/') => {
            (bare(host), port(digits)?)
        }
        _ => (bare(text), default_port),
    };
    if let Ok(ip) = host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        return if is_unicast(ip) {
            Ok(Seed { host: ip.to_string(), port })
        } else {
            Err("expected a unicast address that is not IPv6 link-local".into())
        };
    }
    // This also refuses a mistyped address such as 192.0.2.256, whose last label is a number.
    rustls::pki_types::DnsName::try_from(host.as_str()).map_err(|_| EXPECTED)?;
    Ok(Seed { host, port })
}

pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let address: SocketAddr =
        text.trim().parse().map_err(|_| "expected ADDR:PORT, such as 127.0.0.1:6443 or [::1]:6443")?;
    Ok(SocketAddr::new(address.ip().to_canonical(), port(&address.port().to_string())?))
}

pub fn vip(text: &str) -> Result<SocketAddr, String> {
    let address = listen_address(text)?;
    if is_unicast(address.ip()) {
        Ok(address)
    } else {
        Err("expected one unicast address, not a wildcard, multicast or IPv6 link-local one".into())
    }
}

pub fn floating_vip(text: &str) -> Result<SocketAddr, String> {
    Some(vip(text)?)
        .filter(|vip| !vip.ip().is_loopback())
        .ok_or_else(|| "expected an address that other machines can reach".into())
}

pub fn dead_after(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .ok()
        .filter(|duration| (Duration::from_millis(100)..=Duration::from_secs(300)).contains(duration))
        .ok_or_else(|| "expected a duration with its unit, from 100ms to 5m, such as 300ms or 1s".into())
}

/// One value of `--prefer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefer {
    Near,
    Network(IpNet),
}

impl fmt::Display for Prefer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Near => f.write_str("near"),
            Self::Network(network) => network.fmt(f),
        }
    }
}

pub fn prefer(text: &str) -> Result<Prefer, String> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("near") {
        return Ok(Prefer::Near);
    }
    let network = text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from));
    Ok(Prefer::Network(network.ok_or("expected near, or a network such as 192.0.2.0/24")?.trunc()))
}

pub fn long_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .ok()
        .filter(|duration| (1..=365 * 86_400).contains(&duration.as_secs()))
        .ok_or_else(|| "expected a duration with its unit, from 1s to 365d, such as 30m or 2h".into())
}

pub fn reason(text: &str) -> Result<String, String> {
    let is_short = (1..=200).contains(&text.trim().chars().count());
    if is_short { Ok(text.trim().into()) } else { Err("expected from 1 to 200 characters".into()) }
}

pub fn interface(text: &str) -> Result<String, String> {
    let name = text.trim();
    if (1..16).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_whitespace() || c.is_control()) {
        Ok(name.into())
    } else {
        Err("expected the name of a network interface, such as eth0".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_are_read_as_people_write_them() {
        for (text, expected) in [
            ("192.0.2.11", "192.0.2.11:6443"),
            (" HTTPS://CP1.Example.com:443/ ", "cp1.example.com:443"),
            ("https://cp1", "cp1:443"),
            ("2001:DB8::11", "[2001:db8::11]:6443"),
            ("[2001:db8::11]", "[2001:db8::11]:6443"),
            ("https://[2001:db8::11]:8443", "[2001:db8::11]:8443"),
            ("[::ffff:192.0.2.11]:1", "192.0.2.11:1"),
        ] {
            assert_eq!(seed(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn an_endpoint_is_read_as_a_kubeconfig_means_it() {
        for (text, expected) in [
            (" Auto", "auto"),
            ("api.example.com", "api.example.com:6443"),
            ("https://API.example.com", "api.example.com:443"),
            ("https://[2001:db8::100]:8443/", "[2001:db8::100]:8443"),
        ] {
            assert_eq!(endpoint(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn bad_values_say_what_was_expected() {
        let seeds = ["", "a b", "192.0.2.256", "192.0.2", "cp1:0", "cp1:65536", "cp1:", "http://cp1", "0.0.0.0", "a/b"];
        let vips = ["127.0.0.1", "localhost:6443", "0.0.0.0:6443", "127.0.0.1:0", "[fe80::1]:1", "224.0.0.1:1"];
        let errors = (seeds.map(|text| seed(text).unwrap_err()).into_iter())
            .chain(["true", "off", "", "https://", "https://a:0", "0.0.0.0"].map(|text| endpoint(text).unwrap_err()))
            .chain(["", "far", "192.0.2.0/33", "cp1/24"].map(|text| prefer(text).unwrap_err()))
            .chain(["30", "0s", "2y"].map(|text| long_duration(text).unwrap_err()))
            .chain(vips.map(|text| vip(text).unwrap_err()))
            .chain(["1", "0s", "99ms", "1h", "soon"].map(|text| dead_after(text).unwrap_err()));
        for error in errors {
            assert!(error.starts_with("expected "), "{error}");
        }
    }
}
