//! Prints the tables of `cargo xtask bench fleet`.

use std::thread;

use lb_core::model::DiscoveryMethod::{PollEndpoints, WatchEndpointslices};
use lb_sim::fleet::{crashes_and_restarts, disconnect, rebalances};

const NODES: usize = 5000;

fn joined(counts: &[usize]) -> String {
    Vec::from_iter(counts.iter().map(ToString::to_string)).join(" / ")
}

fn main() -> thread::Result<()> {
    let polling = thread::spawn(|| crashes_and_restarts(NODES, PollEndpoints));
    let (watching, polling) = (crashes_and_restarts(NODES, WatchEndpointslices), polling.join()?);
    println!("| Phase | Connections afterwards | A survivor's probes | Its bare SYNs | The failed one's probes |");
    println!("{}|", "| --- ".repeat(5));
    for (watches, polls) in watching.iter().zip(&polling) {
        println!(
            "| {} | {} | {} / {} | {} / {} | {} / {} |",
            watches.name,
            joined(&watches.connections),
            watches.survivors_probes,
            polls.survivors_probes,
            watches.survivors_syns,
            polls.survivors_syns,
            watches.failed_ones_probes,
            polls.failed_ones_probes,
        );
    }
    println!("\nThe steady means are {} and {} probes a second.\n", watching[0].mean_probes, polling[0].mean_probes);
    println!("|  | Connections moved | Until the last, s | Most new connections in a second, at one other apiserver |");
    println!("{}|", "| --- ".repeat(4));
    for (name, paced_for) in [("paced", NODES), ("if every node started at once", 0)] {
        let result = disconnect(NODES, paced_for);
        println!("| {name} | {} | {} | {} |", result.moved, result.seconds, result.peak);
    }

    println!("\n|  | Before | After | Connections moved | The fewest that could do it |\n{}|", "| --- ".repeat(5));
    for (name, it) in
        ["`lbctl rebalance --cluster` after a rolling restart", "An uncordon"].iter().zip(rebalances(NODES))
    {
        println!("| {name} | {} | {} | {} | {} |", joined(&it.before), joined(&it.after), it.moved, it.fewest);
    }
    Ok(())
}
