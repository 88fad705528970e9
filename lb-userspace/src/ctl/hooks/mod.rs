//! `lbctl hook`: the steps of the chart's hooks.
//!
//! Before Helm deletes anything, a DaemonSet runs `check` on each node. Afterwards another runs `clean`. Helm waits only
//! for Jobs, so each time a Job runs `wait`, which reads the results from the pods' status. `helm test` works in the same
//! way. No step on a worker writes to the API.

mod cluster;
mod node;
mod wait;

use std::{fs, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use lb_core::model::Seed;
use tokio::time::sleep;

use super::api::{self, Cluster, KubeconfigFlags};
use crate::{
    config::{Dirs, SERVICE_ACCOUNT, values},
    kube::access::explain,
};

const ATTEMPTS: u32 = 5;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Step {
    action: Action,
    /// The name of the chart's release
    #[arg(long)]
    release: String,
    /// The name of the node that this runs on
    #[arg(long, default_value = "")]
    node: String,
    /// Apiservers to ask where the `kubernetes` Service does not work
    #[arg(long, value_delimiter = ',', value_parser = values::seed)]
    backend: Vec<Seed>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Action {
    /// Fail unless this node's kubelet is protected
    Test,
    WaitForTests,
    /// Fail if a client of this node still depends on a VIP
    Check,
    WaitForChecks,
    /// Remove what the agent left on this node, provided that the release is gone
    Clean,
    /// The same, and also what agents and lbctl left in the cluster
    CleanWithCluster,
    WaitForCleanups,
}

/// The way to the API of one of the hooks' pods.
struct Release {
    name: String,
    namespace: String,
    backends: Vec<SocketAddr>,
    client: Option<kube::Client>,
}

impl Release {
    /// Runs `work` until it succeeds, with a new choice of apiserver after each failure.
    async fn request<T>(&mut self, work: impl AsyncFn(&kube::Client) -> Result<T>) -> Result<T> {
        let mut attempts = 0;
        loop {
            let attempt = async {
                let client = match self.client.take() {
                    Some(client) => client,
                    None => Cluster::of_operator(&KubeconfigFlags::default(), &self.backends).await?.client,
                };
                work(&client).await.inspect(|_| self.client = Some(client))
            };
            attempts += 1;
            match attempt.await {
                Err(_) if attempts < ATTEMPTS => sleep(RETRY_INTERVAL).await,
                result => return result.map_err(|error| anyhow!(explain(&error))),
            }
        }
    }
}

/// Returns what there is to say of a step that has succeeded.
pub async fn run(step: Step, dirs: &Dirs) -> Result<String> {
    let namespace = fs::read_to_string(Path::new(SERVICE_ACCOUNT).join("namespace"));
    let namespace = namespace.context("this runs only in the chart's pods; `lbctl cleanup` cleans one node")?;
    let mut backends = Vec::new();
    for seed in &step.backend {
        backends.extend(api::resolve(seed).await.unwrap_or_default());
    }
    let release = &mut Release { name: step.release, namespace, backends, client: None };
    match step.action {
        Action::Test => node::test(dirs).await,
        Action::WaitForTests => wait::for_tests(release).await,
        Action::Check => node::check(release, dirs).await,
        Action::WaitForChecks => wait::for_checks(release).await,
        Action::WaitForCleanups => wait::for_cleanups(release).await,
        Action::Clean | Action::CleanWithCluster => {
            if let Some(why) = cluster::why_not_to_clean(release).await? {
                return Ok(format!("{why}, so nothing is removed"));
            }
            if !node::agent_has_stopped(dirs).await {
                ensure!(!cluster::has_agent_on(release, &step.node).await?, "the release's agent has not stopped");
                return Ok("an agent that is not the chart's runs on this node, so nothing is removed".into());
            }
            if step.action == Action::CleanWithCluster {
                release.request(cluster::clean).await?;
            }
            node::clean(dirs)
        }
    }
}
