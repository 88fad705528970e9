//! Settings that are each valid, but cannot work together. `manifest` and `doctor` refuse them, while a running agent
//! does what it can.

use std::{fs::File, path::Path};

use kube::config::Kubeconfig;
use lb_core::model::Seed;

use crate::{
    config::{Config, Discovery, InterceptTarget, Switch, values},
    floating::bgp::password,
    host::resolver,
    intercept,
    state::cache,
};

const GIVE_BACKENDS: &str = "give the apiservers' own addresses with --backend";

/// Each refusal names its cure. `has_other_means` is whether there is a way to the API that the settings do not show.
pub async fn refusals(config: &Config, has_other_means: bool) -> Vec<String> {
    let mut refusals = Vec::new();
    let has_cache = cache::read(&config.dirs.state).is_ok_and(|cache| !cache.backends.is_empty());
    let discovers = config.discovery == Discovery::Auto;
    if config.seeds.is_empty() && !(discovers && (has_cache || has_other_means)) {
        refusals.extend(why_no_backend_is_found(config).await.map(|why| format!("{why}: {GIVE_BACKENDS}")));
    }
    if config.drain_on_cordon == Switch::On && config.kubeconfig.is_none() && !has_other_means {
        refusals.push("--drain-on-cordon needs credentials: give --kubeconfig".into());
    }
    if config.intercept.contains(&InterceptTarget::Auto) && config.kubeconfig.is_none() && !has_other_means {
        refusals.push(format!("--intercept {}", intercept::NO_CREDENTIALS));
    }
    for peer in &config.floating.bgp_peers {
        // A manifest is often made on another machine, or by another user, than the one that reads the file.
        let is_readable = |path: &&Path| File::open(path).is_ok();
        refusals.extend(peer.password_file.as_deref().filter(is_readable).and_then(|path| password::read(path).err()));
    }
    refusals
}

async fn why_no_backend_is_found(config: &Config) -> Option<String> {
    let path = config.kubeconfig.as_ref()?.display();
    if !config.intercept.is_empty() && config.discovery == Discovery::Off {
        return Some("with --discovery off, nothing says which apiservers are behind the endpoint".into());
    }
    let Some(server) = server(config) else {
        let why =
            format!("{path} cannot be read yet, and will name the floating VIP, which needs a backend to lead to");
        return config.floating.vips.first().map(|_| why);
    };
    let (addresses, vips) = (resolver::resolve(&server).await.unwrap_or_default(), config.vips());
    let is_vip = addresses.iter().any(|address| vips.contains(address));
    is_vip.then(|| format!("the server in {path}, {server}, is a VIP, which needs a backend to lead to"))
}

fn server(config: &Config) -> Option<Seed> {
    let file = Kubeconfig::read_from(config.kubeconfig.as_ref()?).ok()?;
    let context = file.contexts.iter().find(|named| Some(&named.name) == file.current_context.as_ref())?;
    let name = &context.context.as_ref()?.cluster;
    values::server(file.clusters.iter().find(|named| named.name == *name)?.cluster.as_ref()?.server.as_ref()?)
}
