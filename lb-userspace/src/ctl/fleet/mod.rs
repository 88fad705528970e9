//! `--cluster`: the commands that cover every node, from any machine that has a kubeconfig.

mod agent;
pub mod drain;
mod nodes;
pub mod status;

use anyhow::Result;
use clap::Args;
use futures_util::{StreamExt, stream};
use lb_core::fleet::NodeView;

use self::nodes::Node;
use super::api::{Cluster, KubeconfigFlags};
use crate::kube::access::explain;

/// With the time that each may take, 500 nodes are done in eight seconds even if none answers.
const NODES_AT_ONCE: usize = 256;

#[derive(Args)]
#[command(mut_group("kubeconfig_flags", |group| group.requires("cluster")))]
pub struct ClusterFlags {
    /// Cover every node of the cluster, through its API
    #[arg(long)]
    pub cluster: bool,
    #[command(flatten)]
    kubeconfig: KubeconfigFlags,
    /// The port of --health-addr, on nodes whose agent is not a pod
    #[arg(long, value_name = "PORT", requires = "cluster", default_value = "6480")]
    health_port: u16,
}

impl ClusterFlags {
    async fn connect(&self) -> Result<Cluster> {
        Cluster::of_operator(&self.kubeconfig, &[]).await
    }
}

/// Each node's name, with what its agent says or why it could not be asked.
type NodeAnswers = Vec<(String, Result<NodeView, String>)>;

async fn survey(client: &kube::Client, nodes: &[Node]) -> NodeAnswers {
    let ask = async |node: &Node| {
        let view = match &node.route {
            Ok(route) => agent::ask(client, route).await.map_err(|error| explain(&error)),
            Err(why) => Err(why.clone()),
        };
        (node.name.clone(), view)
    };
    stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await
}
