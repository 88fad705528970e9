//! `lbctl rebalance` on one node, and what it shares with the same for a whole cluster.

use std::{fmt, net::SocketAddr};

use anyhow::Result;
use lb_core::{
    balance::{self, Rebalance, Totals},
    fleet::NodeView,
    journal::connections,
};
use serde::Serialize;

use super::show;
use crate::{
    config::Dirs,
    control::{
        client,
        schema::{Request, Status},
    },
    text::since_1970,
};

#[derive(Serialize)]
pub struct Outcome {
    dry_run: bool,
    apiservers: Vec<Counts>,
    moves: usize,
    /// The nodes start within this time.
    spread_seconds: u16,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
struct Counts {
    address: SocketAddr,
    before: u64,
    after: u64,
    even: f64,
}

impl Outcome {
    /// Also returns the order to give, if there is one.
    pub fn plan(nodes: &[&NodeView], dry_run: bool) -> (Self, Option<Rebalance>) {
        let loads: Vec<_> = nodes.iter().map(|node| node.load()).collect();
        let (before, plan) = (Totals::of(&loads), balance::plan(&loads, fastrand::u64(..), since_1970().as_secs()));
        let after = plan.as_ref().map_or(&before, |plan| &plan.after);
        let counts = |((&address, &(before, even)), &(after, _))| Counts { address, before, after, even };
        let apiservers = before.0.iter().zip(after.0.values()).map(counts).collect();
        let hides_some = nodes.iter().any(|node| node.counts_incomplete || node.pods.hides_clients());
        let warning = "some connections, such as those of unprotected pods, are neither counted nor moved";
        let (moves, spread_seconds) = plan.as_ref().map_or((0, 0), |plan| (plan.moves, plan.order.spread_seconds));
        let warnings = Vec::from_iter(hides_some.then(|| warning.into()));
        (
            Self { dry_run, apiservers, moves, spread_seconds, warnings },
            plan.filter(|_| !dry_run).map(|plan| plan.order),
        )
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |it: &Counts| {
            [it.address.to_string(), it.before.to_string(), it.after.to_string(), format!("{:.1}", it.even)]
        };
        writeln!(f, "{}", show::table(["APISERVER", "BEFORE", "AFTER", "EVEN"], self.apiservers.iter().map(row)))?;
        let moved = connections(self.moves as u64);
        match (self.moves, self.dry_run) {
            (0, _) => writeln!(f, "No move would make the load more even.")?,
            (_, true) => writeln!(f, "This would move {moved}.")?,
            (_, false) => writeln!(
                f,
                "Moving {moved}, each at a quiet moment. The last node starts within {} s.",
                self.spread_seconds
            )?,
        }
        f.write_str(&show::warnings(&self.warnings))
    }
}

pub fn run(dirs: &Dirs, is_dry_run: bool) -> Result<Outcome> {
    let status: Status = client::request(&dirs.state, &Request::Status)?;
    let (outcome, order) = Outcome::plan(&[&status.summary()], is_dry_run);
    if let Some(order) = order {
        client::request::<()>(&dirs.state, &Request::Rebalance(order))?;
    }
    Ok(outcome)
}
