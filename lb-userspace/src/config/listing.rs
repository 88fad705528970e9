//! The settings by name, for printing and comparing them.

use std::path::PathBuf;

use super::{Config, FloatingConfig, name_of};

impl Config {
    /// Each setting's name, and its value as a flag would give it.
    pub fn as_flags(&self) -> Vec<(&'static str, Option<String>)> {
        fn joined(items: &[impl ToString], separator: &str) -> Option<String> {
            (!items.is_empty()).then(|| items.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator))
        }
        fn list(items: &[impl ToString]) -> Option<String> {
            joined(items, ",")
        }
        let path = |path: Option<&PathBuf>| path.map(|path| path.display().to_string());
        // Naming every field makes a new setting a compile error here.
        let Config {
            given_vips,
            seeds,
            intercept,
            pods,
            drain_on_cordon,
            kubeconfig,
            discovery,
            dataplane,
            ingress_hook,
            interface,
            dead_after,
            prefer,
            calico,
            floating: FloatingConfig { vips, forward, announce, bgp_asn, bgp_router_id, bgp_peers, route_table },
            health_addr,
            cgroup,
            log_format,
            log_level,
            dirs,
        } = self;
        vec![
            ("vip", list(given_vips)),
            ("backend", list(seeds)),
            ("intercept", list(intercept)),
            ("pods", Some(name_of(pods))),
            ("drain-on-cordon", Some(name_of(drain_on_cordon))),
            ("kubeconfig", path(kubeconfig.as_ref())),
            ("discovery", Some(name_of(discovery))),
            ("dataplane", Some(name_of(dataplane))),
            ("ingress-hook", Some(name_of(ingress_hook))),
            ("interface", interface.clone()),
            ("dead-after", Some(format!("{}ms", dead_after.as_millis()))),
            ("prefer", list(prefer)),
            ("calico-configmap", Some(name_of(calico))),
            ("floating-vip", list(vips)),
            ("forward", Some(name_of(forward))),
            ("announce", Some(name_of(announce))),
            ("bgp-asn", bgp_asn.map(|asn| asn.to_string())),
            ("bgp-router-id", bgp_router_id.map(|id| id.to_string())),
            ("bgp-peer", joined(bgp_peers, ";")),
            ("route-table", Some(route_table.to_string())),
            ("health-addr", Some(health_addr.to_string())),
            ("log-format", Some(name_of(log_format))),
            ("log-level", Some(name_of(log_level))),
            ("cgroup", path(cgroup.as_ref())),
            ("pin-dir", path(Some(&dirs.pins))),
            ("state-dir", path(Some(&dirs.state))),
        ]
    }
}
