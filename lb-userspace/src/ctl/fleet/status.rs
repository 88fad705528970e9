//! `lbctl status --cluster`.

use std::{collections::BTreeMap, fmt, net::SocketAddr};

use anyhow::Result;
use lb_core::{
    balance::{self, Totals},
    fleet::{self, NodeView, Oddity},
};
use serde::Serialize;

use super::{ClusterFlags, NodeAnswers, drain::Drains, nodes, survey};
use crate::{
    ctl::show::{or_dash, table},
    text::printable,
};

#[derive(Serialize)]
pub struct Report {
    /// Every node has answered, and is ready.
    pub ready: bool,
    /// Every worker has answered, and its kubelet is protected.
    pub protected: bool,
    nodes: Vec<NodeRow>,
    apiservers: Vec<Share>,
    /// How far the farthest ready apiserver is from its even share, as a part of that.
    skew: f64,
    /// How many connections `lbctl rebalance --cluster` would move.
    excess_connections: usize,
    #[serde(flatten)]
    drains: Drains,
}

#[derive(Serialize)]
struct NodeRow {
    name: String,
    odd: Vec<Oddity>,
    /// Why it could not be asked.
    reason: Option<String>,
    agent: Option<NodeView>,
}

#[derive(Serialize)]
struct Share {
    address: SocketAddr,
    connections: u64,
    /// Its part of the connections of all nodes that answered, from 0 to 1.
    share: f64,
}

pub async fn run(scope: &ClusterFlags) -> Result<Report> {
    let client = scope.connect().await?.client;
    let (nodes, drains) = tokio::join!(nodes::find(&client, scope.health_port), Drains::read(&client));
    let drains = drains.unwrap_or_else(|error| Drains::unreadable(&error));
    Ok(Report::new(survey(&client, &nodes?).await, drains))
}

impl Report {
    fn new(survey: NodeAnswers, drains: Drains) -> Self {
        let views: Vec<_> = survey.iter().map(|(_, view)| view.as_ref().ok()).collect();
        let mut counts = BTreeMap::<_, u64>::new();
        for (&address, backend) in views.iter().flatten().flat_map(|view| &view.backends) {
            *counts.entry(address).or_default() += backend.connections;
        }
        let total = counts.values().sum::<u64>().max(1) as f64;
        let share = |(address, connections)| Share { address, connections, share: connections as f64 / total };
        let loads: Vec<_> = views.iter().flatten().map(|view| view.load()).collect();
        let (skew, excess_connections) =
            (Totals::of(&loads).skew(), balance::plan(&loads, 0, 0).map_or(0, |plan| plan.moves));
        let ready = !views.is_empty() && views.iter().all(|view| view.is_some_and(|view| view.ready));
        let protected = views.iter().all(|view| view.is_some_and(|view| !view.lacks_protection()));
        let mut nodes: Vec<_> = (fleet::oddities(&views).into_iter().zip(survey))
            .map(|(odd, (name, view))| NodeRow { name, odd, reason: view.clone().err(), agent: view.ok() })
            .collect();
        nodes.sort_by_cached_key(|node| (node.odd.is_empty(), node.odd.first().copied(), node.name.clone()));
        Self {
            ready,
            protected,
            nodes,
            apiservers: counts.into_iter().map(share).collect(),
            skew,
            excess_connections,
            drains,
        }
    }

    fn row(&self, node: &NodeRow) -> Vec<String> {
        let agent = node.agent.as_ref();
        let state = agent.map_or("unknown", |agent| if agent.ready { "ready" } else { "not ready" });
        let dataplanes = agent.map(|agent| joined(&agent.dataplanes, ",")).filter(|text| !text.is_empty());
        let endpoints = agent
            .map(|agent| joined(agent.endpoints.iter().map(|(_, state)| state), ","))
            .filter(|text| !text.is_empty());
        let mut row = vec![
            node.name.clone(),
            state.into(),
            or_dash(agent.map(|a| &a.version)),
            or_dash(dataplanes),
            or_dash(endpoints),
            or_dash(agent.map(|a| a.kubelet)),
            or_dash(agent.map(|a| a.pods)),
        ];
        for Share { address, .. } in &self.apiservers {
            let backend = agent.and_then(|agent| agent.backends.get(address));
            row.push(or_dash(backend.map(|backend| format!("{} ({})", backend.state, backend.connections))));
        }
        row.push(node.reason.clone().unwrap_or_else(|| joined(&node.odd, "; ")));
        row
    }
}

fn joined(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut header =
            ["NODE", "AGENT", "VERSION", "DATAPLANE", "ENDPOINT", "KUBELET", "PODS"].map(String::from).to_vec();
        header.extend(self.apiservers.iter().map(|share| share.address.to_string()));
        header.push("NOTE".into());
        writeln!(f, "{}", table(header, self.nodes.iter().map(|node| self.row(node))))?;
        let share = |s: &Share| [s.address.to_string(), s.connections.to_string(), format!("{:.0}%", 100.0 * s.share)];
        writeln!(f, "{}", table(["APISERVER", "CONNECTIONS", "SHARE"], self.apiservers.iter().map(share)))?;
        if !self.drains.is_empty() {
            writeln!(f, "{}", self.drains)?;
        }
        let count = |ready| self.nodes.iter().filter(|node| node.agent.as_ref().map(|a| a.ready) == ready).count();
        let agents = || self.nodes.iter().filter_map(|node| Some((&node.name, node.agent.as_ref()?)));
        let mut nodes_by_reason = BTreeMap::<_, Vec<_>>::new();
        for (name, agent) in agents() {
            agent.kubelet_reason.iter().for_each(|reason| nodes_by_reason.entry(reason).or_default().push(name));
        }
        for (reason, names) in nodes_by_reason {
            let more = if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
            writeln!(f, "{}", printable(&format!("kubelet on {}{more}: {reason}", names[0])))?;
        }
        let advice = match self.excess_connections {
            0 => "no move would help".into(),
            count => format!("`lbctl rebalance --cluster` would move {count} of the connections"),
        };
        writeln!(f, "Skew: an apiserver is {:.0}% from its even share, and {advice}.", 100.0 * self.skew)?;
        let sum =
            |count: fn(&NodeView) -> usize| agents().map(|(_, agent)| count(agent)).fold(0, usize::saturating_add);
        let (with, without) = (sum(|agent| agent.protected_clients), sum(|agent| agent.unprotected_clients));
        writeln!(f, "Clients on the hosts: {with} connections have failover, and {without} have none.")?;
        writeln!(f, "Workers whose kubelet is not protected: {}.", sum(|agent| agent.lacks_protection().into()))?;
        writeln!(f, "Nodes: {} ready, {} not ready, {} unknown.", count(Some(true)), count(Some(false)), count(None))
    }
}
