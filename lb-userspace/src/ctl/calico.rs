//! `lbctl calico`: does once, with an administrator's credentials, what a static pod has no right to do.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use lb_core::calico::{self as decision, Decision, NAME, Policy};
use serde::Serialize;

use super::{
    api::{Cluster, KubeconfigFlags},
    node,
};
use crate::{
    config::{Dirs, values},
    kube::{
        access::{explain, status_of},
        calico::config_map,
    },
};

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    kubeconfig: KubeconfigFlags,
    /// Say what would be written, and write nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Fill the ConfigMap with a VIP, or create it where Calico is installed without one
    Publish {
        #[command(flatten)]
        common: Common,
        /// The address to publish [default: the VIPs of this node's agent]
        #[arg(long, value_name = "ADDR:PORT", value_delimiter = ',', value_parser = values::vip)]
        vip: Vec<SocketAddr>,
        /// As `--calico-configmap always`: replace another value, and write under the Tigera operator
        #[arg(long)]
        always: bool,
    },
    /// Put back what the ConfigMap held before it was published
    Restore(Common),
}

#[derive(Serialize)]
pub struct CalicoResult {
    /// The ConfigMap was written, or without `--dry-run` would have been.
    pub changed: bool,
    pub message: String,
}

pub async fn run(command: Command, dirs: &Dirs) -> Result<CalicoResult> {
    let status = node::status(dirs);
    let backends: Vec<_> = status.iter().flat_map(|status| &status.backends).map(|backend| backend.address).collect();
    let (common, policy) = match command {
        Command::Restore(common) => (common, None),
        Command::Publish { common, mut vip, always } => {
            if vip.is_empty() {
                let served = status.context("give --vip, or run this beside an agent")?.vips;
                vip = served.iter().filter(|vip| !vip.optional).map(|vip| vip.address).collect();
                ensure!(!vip.is_empty(), "this node's agent only intercepts: give it a --vip for Calico to use");
            }
            (common, Some(Policy { vips: vip, always, create: true, respect_restore: false }))
        }
    };
    let cluster = Cluster::of_operator(&common.kubeconfig, &backends).await?;
    let mut conflicts = 0;
    loop {
        match attempt(&cluster, policy.as_ref(), common.dry_run, &backends).await {
            Err(error) if status_of(&error) == Some(409) && conflicts < 5 => conflicts += 1,
            result => return result.map_err(|error| anyhow!(explain(&error))),
        }
    }
}

/// Publishes by `policy`, or restores without one.
async fn attempt(
    cluster: &Cluster,
    policy: Option<&Policy>,
    dry_run: bool,
    backends: &[SocketAddr],
) -> Result<CalicoResult> {
    let client = &cluster.client;
    let calico = config_map::detect(client).await?;
    let map = config_map::read(client, calico).await?;
    let contents = map.as_ref().map(config_map::contents);
    let place = format!("{}/{NAME}", calico.namespace());
    let unchanged = |message| Ok(CalicoResult { changed: false, message });
    let message = match policy.map(|policy| decision::decide(policy, calico, contents.as_ref())) {
        Some(Decision::Fine(message)) => return unchanged(message),
        Some(Decision::Report(message)) => bail!("{}", message.replace("--calico-configmap always", "--always")),
        Some(Decision::Write(vips)) => {
            let mut backends = [backends, &cluster.listed().await].concat();
            backends.sort();
            backends.dedup();
            let (host, port) = config_map::verify(&vips, &backends, cluster.credentials.authority.as_deref()).await?;
            if dry_run {
                format!("{place} would name {host}, port {port}")
            } else {
                config_map::publish(client, calico, map.as_ref(), &host, port).await?
            }
        }
        None => match map.as_ref().zip(contents.as_ref().and_then(decision::restored)) {
            None => return unchanged(format!("{place} holds nothing that apiserver-lb wrote")),
            Some(_) if dry_run => format!("{place} would be put back as it was"),
            Some((map, (before, delete))) => config_map::restore(client, calico, map, before, delete).await?,
        },
    };
    Ok(CalicoResult { changed: true, message })
}
