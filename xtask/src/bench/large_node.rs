//! What an idle agent costs on a node with many pods, in a large cluster, with many open connections.

use std::{fmt::Write, fs, thread::sleep, time::Duration};

use anyhow::Result;
use lb_lab::{Dataplane, Lab, StandIn};

use super::{contestant::Contestant, table::Table};

const WINDOW: Duration = Duration::from_secs(60);

fn commands() -> Result<String> {
    let mut commands = String::new();
    for pair in 0..500 {
        let name = |end| format!("cali{end}{pair:010x}");
        writeln!(commands, "link add {0} up type veth peer name {1}\nlink set {1} up", name('a'), name('b'))?;
    }
    for route in 0..5_000 {
        writeln!(commands, "route add 10.{}.{}.0/24 via 192.0.2.1", route / 250, route % 250)?;
    }
    Ok(commands)
}

pub fn run(lab: &Lab) -> Result<()> {
    let (mut table, batch) = (Table::default(), lab.dir.join("large-node"));
    fs::write(&batch, commands()?)?;
    let server = StandIn::start(lab, &lab.host("cp1", 11)?)?;
    let backends = [server.host.address()];
    for dataplane in Dataplane::ALL {
        let agent = lab.agent_on(dataplane, &backends)?;
        // Without IPv6 the veths send nothing, and take no room in the machine's neighbour table.
        agent.host.sysctl("net/ipv6/conf/default/disable_ipv6", "1")?;
        agent.host.sh(&format!("ip -batch {}", batch.display()))?;
        let ours = Contestant::ours(dataplane, agent, &backends)?;
        let open = || Ok((0..6_000).map(|_| StandIn::greeted(ours.address)).collect::<Result<Vec<_>, _>>()?);
        let _held = ours.host.enter(open)?;
        sleep(Duration::from_secs(10));
        let before = ours.process()?.usage()?.cpu;
        sleep(WINDOW);
        let share = (ours.process()?.usage()?.cpu - before).div_duration_f64(WINDOW);
        table.add("Idle CPU, % of a core", dataplane, 100.0 * share);
    }
    println!("\n{table}");
    Ok(())
}
