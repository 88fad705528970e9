//! `cargo xtask bench`. Each benchmark prints the tables that the docs hold.

mod agent;
mod bgp;
mod chart;
mod cluster;
mod contestant;
mod cost;
mod failover;
mod floating;
mod health;
mod keepalived;
mod large_node;
mod pods;
mod programs;
mod speed;
mod table;
mod timeline;

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    setup::Need,
    shell::{cargo, in_lab, run},
};

#[derive(Subcommand)]
pub enum Bench {
    /// Latency, throughput and CPU beside a direct connection, nginx, haproxy and nftables. This is the default
    Speed {
        /// Measure only what protecting the Service costs the pods' other traffic
        #[arg(long)]
        only_pods: bool,
    },
    /// What clients see when an apiserver fails, beside nginx and haproxy
    Failover {
        #[arg(long, default_value = "3")]
        rounds: usize,
        /// How often a leading kube-scheduler meets each fault
        #[arg(long, default_value = "10")]
        leader_rounds: usize,
        /// The same for one in a pod, which dials the `kubernetes` Service
        #[arg(long, default_value = "10")]
        pod_rounds: usize,
    },
    /// How soon the floating VIP moves, and its throughput beside nftables
    Floating,
    /// The floating VIP on unwell links, nodes and fabrics, beside keepalived
    Keepalived,
    /// How soon BIRD and FRR drop a node's route
    Bgp,
    /// The agent's memory and CPU, and how soon it starts, falls back and repairs
    Agent,
    /// The agent's idle CPU with 1,000 interfaces, 5,000 routes and 6,000 connections
    LargeNode,
    /// What each idle agent costs an apiserver, beside haproxy's checks
    Cost,
    /// How long `lbctl --cluster` takes, with 500 nodes
    Cluster,
    /// Simulate 5,000 nodes through a crash, a rolling restart and a disconnect
    Fleet,
    /// A seeded mix of faults under load, checking every byte and that nothing leaks
    Soak {
        #[arg(long, default_value = "20")]
        minutes: u64,
        #[arg(long, default_value = "1")]
        seed: u64,
    },
}

pub fn bench(which: Bench) -> Result<()> {
    const NEEDS: &[Need] = &[Need::Lab, Need::Scenarios];
    match which {
        Bench::Speed { only_pods } => in_lab(NEEDS, |lab| speed::run(lab, only_pods)),
        Bench::Failover { rounds, leader_rounds, pod_rounds } => {
            in_lab(NEEDS, |lab| failover::run(lab, rounds, leader_rounds, pod_rounds))
        }
        Bench::Floating => in_lab(NEEDS, floating::run),
        Bench::Keepalived => in_lab(NEEDS, keepalived::run),
        Bench::Bgp => in_lab(NEEDS, bgp::run),
        Bench::Agent => in_lab(NEEDS, agent::run),
        Bench::LargeNode => in_lab(NEEDS, large_node::run),
        Bench::Cost => in_lab(NEEDS, cost::run),
        Bench::Cluster => in_lab(NEEDS, cluster::run),
        Bench::Fleet => run(cargo().args(["run", "--locked", "--release", "--package=lb-sim", "--example=fleet"])),
        Bench::Soak { minutes, seed } => {
            in_lab(NEEDS, |lab| lb_lab::soak::run(lab, Duration::from_secs(minutes * 60), seed))
        }
    }
}
