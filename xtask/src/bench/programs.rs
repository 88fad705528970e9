//! The packet programs alone, timed by the kernel with `BPF_PROG_TEST_RUN`.

use std::time::Duration;

use anyhow::Result;
use lb_lab::{
    PACKET_VIP, PACKET_VIP6,
    packet::{ACK, Extras, PacketProgram, Programs, SYN, Segment},
};

use super::table::{Table, quantile};

/// A run leaves our own frame translated, so each must be timed by itself.
fn median_of_single_runs(time: impl Fn() -> Result<Duration>) -> Result<f64> {
    Ok(quantile(&(0..5_000).map(|_| Ok(time()?.as_nanos() as f64)).collect::<Result<Vec<_>>>()?, 0.5))
}

pub fn run() -> Result<()> {
    const REPEATS: u32 = 1_000_000;
    let mut table = Table::default();
    for (family, vip, [client, backend, other]) in [
        ("IPv4", PACKET_VIP, ["192.0.2.21:40000", "192.0.2.11:6443", "192.0.2.9:443"]),
        ("IPv6", PACKET_VIP6, ["[2001:db8::21]:40000", "[2001:db8::11]:6443", "[2001:db8::9]:443"]),
    ] {
        let (client, backend) = (client.parse()?, backend.parse()?);
        let programs = Programs::load(&[vip], &[backend])?;
        let frame = |from, to, flags, seq, ack| Segment::new(from, to, flags, seq, ack).frame(Extras::default());
        programs.run(PacketProgram::Egress, &frame(client, vip, SYN, 0, 0))?;
        programs.run(PacketProgram::Ingress, &frame(backend, client, SYN | ACK, 0, 1))?;
        let foreign = frame(client, other.parse()?, ACK, 1, 1);
        for hook in PacketProgram::ALL.repeat(5) {
            let column = format!("{hook:?}");
            let [ours, nothing] = [programs.time(hook, &foreign, REPEATS)?, hook.time_of_nothing(&foreign, REPEATS)?]
                .map(|time| time.as_nanos() as f64);
            table.add("A program that only returns, ns", &column, nothing);
            table.add(&format!("Ours adds for another's {family} segment, ns"), &column, ours - nothing);

            let own = if hook == PacketProgram::Egress {
                frame(client, vip, ACK, 1, 1)
            } else {
                frame(backend, client, ACK, 1, 1)
            };
            let timed = median_of_single_runs(|| programs.time(hook, &own, 1))?;
            let clock = median_of_single_runs(|| programs.time(hook, &foreign, 1))? - (ours - nothing);
            table.add(&format!("Ours adds for an {family} segment that it translates, ns"), &column, timed - clock);
        }
    }
    println!("\n{table}");
    Ok(())
}
