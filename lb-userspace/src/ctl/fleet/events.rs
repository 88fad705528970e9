//! `lbctl events --cluster`.

use std::{collections::BTreeSet, fmt, time::Duration};

use anyhow::Result;
use lb_core::{
    journal::{MOST_NAMED, connections},
    timeline::{self, Entry},
};
use serde::Serialize;

use super::{ClusterFlags, ask_all, nodes, unanswered};
use crate::{control::schema::Change, ctl::show, text::printable};

const NODES_NAMED: usize = 4;

#[derive(Serialize)]
pub struct Timeline {
    events: Vec<Event>,
    warnings: Vec<String>,
}

/// The change is as the first node saw it, but a reset has the connections and clients of all.
#[derive(Serialize)]
struct Event {
    #[serde(flatten)]
    change: Change,
    /// When the last node saw it.
    last_time: String,
    nodes: Vec<String>,
}

struct Seen {
    node: String,
    since_1970: Duration,
    change: Change,
}

impl Seen {
    /// A reset's reason starts with a count, which differs from node to node.
    fn count_and_cause(&self) -> Option<(u64, &str)> {
        let (count, cause) = self.change.reason.as_ref().filter(|_| self.change.state == "reset")?.split_once(", ")?;
        Some((count.split(' ').next()?.parse().ok()?, cause))
    }
}

impl Entry for Seen {
    type News = (String, Option<std::net::SocketAddr>, String, Option<String>);

    fn time(&self) -> Duration {
        self.since_1970
    }

    fn node(&self) -> &str {
        &self.node
    }

    fn news(&self) -> Self::News {
        let Change { kind, address, state, reason, .. } = &self.change;
        // Which checks a starting apiserver fails depends on the moment at which a node asks.
        let gist =
            reason.as_deref().map(|reason| if reason.starts_with("/readyz fails") { "/readyz fails" } else { reason });
        (kind.clone(), *address, state.clone(), self.count_and_cause().map(|(_, cause)| cause).or(gist).map(Into::into))
    }
}

fn merge(seen: &[Seen]) -> Option<Event> {
    let (first, last) = seen.first().zip(seen.last())?;
    let mut change = first.change.clone();
    if let Some((_, cause)) = first.count_and_cause() {
        let count = seen.iter().filter_map(Seen::count_and_cause).fold(0, |sum, (count, _)| count.saturating_add(sum));
        change.reason = Some(format!("{}, {cause}", connections(count)));
    }
    let mut named = BTreeSet::new();
    let clients = seen.iter().flat_map(|it| &it.change.clients).filter(|&client| named.insert(client));
    change.clients = clients.take(MOST_NAMED).cloned().collect();
    let mut nodes: Vec<_> = seen.iter().map(|it| it.node.clone()).collect();
    nodes.sort();
    Some(Event { change, last_time: last.change.time.clone(), nodes })
}

pub async fn run(scope: &ClusterFlags, period: Duration) -> Result<Timeline> {
    let client = scope.connect().await?.client;
    let (nodes, path) = (nodes::find(&client, scope.health_port).await?, format!("/events/{}", period.as_secs()));
    let answers = ask_all(&client, &nodes, &path, |body| serde_json::from_slice::<Vec<Change>>(body).ok()).await;
    let (warnings, mut seen) = (Vec::from_iter(unanswered(&answers)), Vec::new());
    for (node, changes) in answers {
        let of_node = |change: Change| Seen { node: node.clone(), since_1970: change.since_1970(), change };
        seen.extend(changes.into_iter().flatten().map(of_node));
    }
    Ok(Timeline { events: timeline::fold(seen).iter().filter_map(|event| merge(event)).collect(), warnings })
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.events.is_empty() {
            writeln!(f, "No agent has recorded anything in that time.")?;
        }
        for Event { change, nodes, .. } in &self.events {
            let mut names = nodes[..nodes.len().min(NODES_NAMED)].join(", ");
            if nodes.len() > NODES_NAMED {
                names += &format!(" and {} more", nodes.len() - NODES_NAMED);
            }
            writeln!(f, "{}  (on {})", show::change(change).trim_end(), printable(&names))?;
        }
        f.write_str(&show::warnings(&self.warnings))
    }
}
