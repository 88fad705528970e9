//! Decides whether to write Calico's `kubernetes-services-endpoint` ConfigMap, and what.
//!
//! Its consumers import every key as a variable, so our own records are annotations.

mod agent;

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::agent::{Memory, ProvenVips};
use crate::model::address::is_localhost;

pub const NAME: &str = "kubernetes-services-endpoint";
pub const NOT_INSTALLED: &str = "Calico is not installed";
const HOST: &str = "KUBERNETES_SERVICE_HOST";
const PORT: &str = "KUBERNETES_SERVICE_PORT";
const PUBLISHED: &str = "apiserver-lb/published";
const PREVIOUS: &str = "apiserver-lb/previous";
const RESTORED: &str = "apiserver-lb/restored";

/// The parts of the ConfigMap that we read and write.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfigMap {
    pub data: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// How Calico is installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Installation {
    Absent,
    Manifests,
    Operator(Bootstrap),
}

/// The Installation's `bpfNetworkBootstrap`. With it, the operator counts the ConfigMap's existence as an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bootstrap {
    Disabled,
    Enabled,
    /// We may not read the Installation.
    Unknown,
}

impl Installation {
    pub fn is_operator(self) -> bool {
        matches!(self, Self::Operator(_))
    }

    pub fn namespace(self) -> &'static str {
        if self.is_operator() { "tigera-operator" } else { "kube-system" }
    }
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub vips: Vec<SocketAddr>,
    /// Replace another value, and write under the operator.
    pub always: bool,
    /// Create the map where Calico is installed without one.
    pub create: bool,
    /// Leave a map alone after `lbctl calico restore`.
    pub respect_restore: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Nothing needs doing.
    Fine(String),
    /// An operator should look at this, and we may not change it.
    Report(String),
    /// Publish the first of these that the certificates name.
    Write(Vec<SocketAddr>),
}

/// The two keys as they were before our first write.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Previous {
    existed: bool,
    host: Option<String>,
    port: Option<String>,
}

fn key(map: &ConfigMap, name: &str) -> Option<String> {
    map.data.get(name).cloned()
}

/// Its host and port, unless both are blank.
fn value(map: &ConfigMap) -> Option<(String, String)> {
    let [host, port] = [HOST, PORT].map(|name| key(map, name).unwrap_or_default().trim().to_owned());
    (!host.is_empty()).then_some((host, port))
}

fn host_port((host, port): &(String, String)) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn names_vip((host, port): &(String, String), vip: SocketAddr) -> bool {
    let is_localhost = host.eq_ignore_ascii_case("localhost") && is_localhost(vip.ip());
    port.parse() == Ok(vip.port()) && (is_localhost || host.parse() == Ok(vip.ip()))
}

/// Whether Calico's pods would dial this VIP.
pub fn names(map: &ConfigMap, vip: SocketAddr) -> bool {
    value(map).is_some_and(|value| names_vip(&value, vip))
}

pub fn is_restored(map: &ConfigMap) -> bool {
    map.annotations.contains_key(RESTORED)
}

/// Whether it still holds what some agent wrote.
pub fn is_published(map: &ConfigMap) -> bool {
    value(map).is_some_and(|value| map.annotations.get(PUBLISHED) == Some(&host_port(&value)))
}

pub fn decide(policy: &Policy, calico: Installation, map: Option<&ConfigMap>) -> Decision {
    let place = format!("{}/{NAME}", calico.namespace());
    if calico == Installation::Operator(Bootstrap::Enabled) {
        return match map {
            None => Decision::Fine(format!("{place} is not needed with bpfNetworkBootstrap")),
            Some(_) => Decision::Report(format!("{place} must not exist with bpfNetworkBootstrap: delete it")),
        };
    }
    // Under the operator, components on the pod network may read the same keys, and their loopback is not the node's.
    let candidates: Vec<_> =
        policy.vips.iter().copied().filter(|vip| !calico.is_operator() || !vip.ip().is_loopback()).collect();
    let current = map.and_then(value);
    let found = match (&current, map) {
        (Some(value), _) if policy.vips.iter().any(|&vip| names_vip(value, vip)) => {
            return Decision::Fine(format!("{place} names {}", host_port(value)));
        }
        (Some(value), Some(map)) if policy.vips.is_empty() && is_published(map) => {
            return Decision::Report(format!(
                "{place} names {}, which no node need serve: name it with --vip, or run `lbctl calico restore`",
                host_port(value)
            ));
        }
        (Some(value), _) => format!("{place} names {}, which is not a VIP", host_port(value)),
        (None, Some(_)) => format!("{place} is empty"),
        (None, None) if policy.always || (policy.create && calico != Installation::Absent) => {
            format!("{place} is missing")
        }
        (None, None) if calico == Installation::Absent => return Decision::Fine(NOT_INSTALLED.into()),
        (None, None) => return Decision::Fine(format!("{place} does not exist")),
    };
    if policy.vips.is_empty() {
        Decision::Fine(format!("{found}; it is left alone, since --vip names no address for it"))
    } else if policy.respect_restore && map.is_some_and(is_restored) {
        Decision::Report(format!("{found}; it was restored, and is left alone until `lbctl calico publish`"))
    } else if !policy.always && calico.is_operator() {
        Decision::Report(format!(
            "{found}; a write restarts calico-node everywhere, so only --calico-configmap always makes one"
        ))
    } else if !policy.always && current.is_some() {
        Decision::Report(format!("{found}; only --calico-configmap always replaces a value"))
    } else if candidates.is_empty() {
        Decision::Report(format!(
            "{found}; under the Tigera operator pods read it too, so it needs a --vip that is not loopback"
        ))
    } else if map.is_none() && calico == Installation::Operator(Bootstrap::Unknown) {
        Decision::Report(format!(
            "{found}; with bpfNetworkBootstrap it must stay so, and finding that out needs get on the Installation"
        ))
    } else {
        Decision::Write(candidates)
    }
}

/// The map with our address in it.
pub fn published(map: Option<&ConfigMap>, host: &str, port: u16) -> ConfigMap {
    let mut next = map.cloned().unwrap_or_default();
    if !(is_published(&next) && next.annotations.contains_key(PREVIOUS)) {
        let previous = Previous { existed: map.is_some(), host: key(&next, HOST), port: key(&next, PORT) };
        next.annotations.insert(PREVIOUS.into(), serde_json::json!(previous).to_string());
    }
    let value = (host.to_owned(), port.to_string());
    next.annotations.remove(RESTORED);
    next.annotations.insert(PUBLISHED.into(), host_port(&value));
    next.data.extend([(HOST.into(), value.0), (PORT.into(), value.1)]);
    next
}

/// The map as it was before us, and whether it should then be deleted. None unless it holds what we wrote.
///
/// The result is marked, or running agents would fill it again at once.
pub fn restored(map: &ConfigMap) -> Option<(ConfigMap, bool)> {
    let previous: Previous = serde_json::from_str(map.annotations.get(PREVIOUS).filter(|_| is_published(map))?).ok()?;
    let mut next = map.clone();
    let data = &mut next.data;
    for (name, before) in [(HOST, previous.host), (PORT, previous.port)] {
        data.remove(name);
        if let Some(before) = before {
            data.insert(name.into(), before);
        }
    }
    let delete = !previous.existed && data.is_empty();
    next.annotations.retain(|name, _| name != PUBLISHED && name != PREVIOUS);
    next.annotations.insert(RESTORED.into(), "true".into());
    Some((next, delete))
}

/// The same with no trace of us, for when no agent is left. None if it has none already.
pub fn uninstalled(map: &ConfigMap) -> Option<(ConfigMap, bool)> {
    let (mut next, delete) = restored(map).unwrap_or_else(|| (map.clone(), false));
    next.annotations.retain(|name, _| ![PUBLISHED, PREVIOUS, RESTORED].contains(&name.as_str()));
    (next != *map).then_some((next, delete))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> ConfigMap {
        ConfigMap { data: pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect(), ..ConfigMap::default() }
    }

    fn verdict(always: bool, create: bool, calico: Installation, map: Option<&ConfigMap>) -> &'static str {
        let policy = Policy { vips: vec!["127.0.0.1:6443".parse().unwrap()], always, create, respect_restore: true };
        match decide(&policy, calico, map) {
            Decision::Fine(_) => "fine",
            Decision::Report(_) => "report",
            Decision::Write(_) => "write",
        }
    }

    #[test]
    fn each_mode_writes_only_what_it_may() {
        use Installation::{Absent, Manifests, Operator};
        let (empty, blank) = (map(&[]), map(&[(HOST, " "), (PORT, "")]));
        let (localhost, other) =
            (map(&[(HOST, "localhost"), (PORT, "6443")]), map(&[(HOST, "192.0.2.11"), (PORT, "6443")]));
        let other_port = map(&[(HOST, "localhost"), (PORT, "443")]);
        // The verdicts are for auto on eBPF, auto on the proxy, and always.
        for (calico, map, expected) in [
            (Manifests, Some(&empty), ["write", "write", "write"]),
            (Absent, Some(&blank), ["write", "write", "write"]),
            (Manifests, None, ["fine", "write", "write"]),
            (Absent, None, ["fine", "fine", "write"]),
            (Manifests, Some(&localhost), ["fine", "fine", "fine"]),
            (Manifests, Some(&other), ["report", "report", "write"]),
            (Manifests, Some(&other_port), ["report", "report", "write"]),
            (Operator(Bootstrap::Enabled), None, ["fine", "fine", "fine"]),
            (Operator(Bootstrap::Enabled), Some(&localhost), ["report", "report", "report"]),
            (Operator(Bootstrap::Disabled), Some(&empty), ["report", "report", "report"]),
            (Operator(Bootstrap::Disabled), None, ["fine", "report", "report"]),
        ] {
            let got = [(false, false), (false, true), (true, false)]
                .map(|(always, create)| verdict(always, create, calico, map));
            assert_eq!(got, expected, "{calico:?} {map:?}");
        }
    }

    #[test]
    fn restoring_undoes_any_number_of_publishes_and_stops_the_next() {
        let before = map(&[(HOST, ""), ("OTHER", "kept")]);
        let after = published(Some(&published(Some(&before), "::1", 6443)), "127.0.0.1", 6443);
        assert_eq!(after.data, map(&[(HOST, "127.0.0.1"), (PORT, "6443"), ("OTHER", "kept")]).data);
        let (back, delete) = restored(&after).unwrap();
        assert_eq!((&back.data, delete), (&before.data, false));
        assert_eq!(verdict(true, true, Installation::Manifests, Some(&back)), "report");
        assert!(restored(&published(None, "localhost", 6443)).unwrap().1);
    }

    #[test]
    fn uninstalling_leaves_the_map_as_it_was_before_whether_or_not_it_was_restored() {
        let before = map(&[("OTHER", "kept")]);
        let after = published(Some(&before), "127.0.0.1", 6443);
        for map in [restored(&after).unwrap().0, after] {
            assert_eq!(uninstalled(&map), Some((before.clone(), false)));
        }
        assert_eq!(uninstalled(&before), None);
    }

    #[test]
    fn nothing_is_written_without_a_vip_for_clients() {
        let policy = Policy { vips: Vec::new(), always: true, create: true, respect_restore: true };
        assert!(matches!(decide(&policy, Installation::Manifests, Some(&map(&[]))), Decision::Fine(_)));
        let ours = published(None, "127.0.0.1", 6443);
        assert!(matches!(decide(&policy, Installation::Manifests, Some(&ours)), Decision::Report(_)));
    }

    #[test]
    fn a_value_that_someone_else_wrote_since_is_not_restored() {
        let mut changed = published(None, "127.0.0.1", 6443);
        changed.data.insert(HOST.into(), "192.0.2.11".into());
        assert!(restored(&changed).is_none());
    }
}
