//! `lbctl rebalance --cluster`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{ClusterFlags, drain, nodes, survey, unanswered};
use crate::ctl::rebalance::Outcome;

pub async fn run(scope: &ClusterFlags, is_dry_run: bool) -> Result<Outcome> {
    let client = scope.connect().await?.client;
    let answers = survey(&client, &nodes::find(&client, scope.health_port).await?).await;
    let views: Vec<_> = answers.iter().flat_map(|(_, view)| view).collect();
    // Every node obeys the order, so it must not rest on what only a few of them say.
    ensure!(
        2 * views.len() > answers.len(),
        "only {} of {} nodes have answered; see `lbctl status --cluster`",
        views.len(),
        answers.len()
    );
    let (mut outcome, order) = Outcome::plan(&views, is_dry_run);
    outcome.warnings.extend(unanswered(&answers));
    if order.is_some() {
        drain::update(&client, BTreeMap::new(), order.as_ref(), |_| Ok(())).await?;
    }
    Ok(outcome)
}
