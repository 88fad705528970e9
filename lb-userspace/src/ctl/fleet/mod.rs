//! `--cluster`: the commands that cover every node, from any machine that has a kubeconfig.

mod agent;
pub mod drain;
pub mod events;
mod nodes;
pub mod rebalance;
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
type NodeAnswers<T = NodeView> = Vec<(String, Result<T, String>)>;

async fn survey(client: &kube::Client, nodes: &[Node]) -> NodeAnswers {
    ask_all(client, nodes, "/summary", agent::parse_summary).await
}

async fn ask_all<T>(
    client: &kube::Client,
    nodes: &[Node],
    path: &str,
    parse: fn(&[u8]) -> Option<T>,
) -> NodeAnswers<T> {
    let ask = async |node: &Node| {
        let view = match &node.route {
            Ok(route) => agent::ask(client, route, path, parse).await.map_err(|error| explain(&error)),
            Err(why) => Err(why.clone()),
        };
        (node.name.clone(), view)
    };
    stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await
}

/// A warning that names the nodes which could not be asked, if there are any.
fn unanswered<T>(answers: &NodeAnswers<T>) -> Option<String> {
    let silent: Vec<_> = answers.iter().filter_map(|(name, answer)| Some((name, answer.as_ref().err()?))).collect();
    let ((name, why), others) = (silent.iter().min()?, silent.len() - 1);
    let more = if others > 0 {
        format!("; nor can {others} more, which `lbctl status --cluster` lists")
    } else {
        String::new()
    };
    Some(format!("{name} cannot be asked: {why}{more}"))
}
