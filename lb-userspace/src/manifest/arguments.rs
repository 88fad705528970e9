//! The command line that gives a configuration.

use std::path::PathBuf;

use crate::config::{Config, ConfigFile, FloatingConfig, name_of};

/// `run`, and each setting that is not at its default. With a file, it has that and the flags that win over it.
pub fn of(config: &Config, file: Option<&ConfigFile>) -> Vec<String> {
    let defaults = Config::default();
    let (base, given) = file.map_or((&defaults, &defaults), |file| (&file.alone, &file.without));
    let mut words = vec!["run".to_owned()];
    words.extend(file.map(|file| format!("--config={}", file.path.display())));
    let [defaults, base, given] = [&defaults, base, given].map(values);
    for (index, setting) in values(config).iter().enumerate() {
        if let (name, Some(value)) = setting
            && (*setting != base[index] || given[index] != defaults[index])
        {
            words.push(format!("--{name}={value}"));
        }
    }
    words
}

fn values(config: &Config) -> Vec<(&'static str, Option<String>)> {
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
        kubeconfig,
        discovery,
        dataplane,
        ingress_hook,
        interface,
        dead_after,
        calico,
        floating: FloatingConfig { vips, forward, announce, bgp_asn, bgp_router_id, bgp_peers, route_table },
        health_addr,
        cgroup,
        log_format,
        log_level,
        dirs,
    } = config;
    vec![
        ("vip", list(given_vips)),
        ("backend", list(seeds)),
        ("intercept", list(intercept)),
        ("kubeconfig", path(kubeconfig.as_ref())),
        ("discovery", Some(name_of(discovery))),
        ("dataplane", Some(name_of(dataplane))),
        ("ingress-hook", Some(name_of(ingress_hook))),
        ("interface", interface.clone()),
        ("dead-after", Some(format!("{}ms", dead_after.as_millis()))),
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
