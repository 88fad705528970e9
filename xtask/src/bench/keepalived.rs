//! The floating VIP beside keepalived, on links, nodes and fabrics that are unwell.

use std::{
    fs,
    net::SocketAddr,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use lb_lab::{Cluster, Connection, FLOATING_VIP, Floaters, Host, Lab, PACKET_VIP, Process, eventually, output, within};
use nix::sys::signal::Signal;

use super::{floating::outage, table::Table};

const ROUNDS: usize = 3;
const CONTESTANTS: [&str; 3] = ["masquerade", "local", "keepalived"];
/// What has not happened by then is taken never to.
const PATIENCE: Duration = Duration::from_secs(10);

/// The nodes that share an address.
enum Group<'a> {
    Ours(Floaters<'a>),
    Keepalived { nodes: Vec<(Host, Process)>, vip: SocketAddr, interface: &'static str },
}

impl<'a> Group<'a> {
    fn start(lab: &'a Lab, name: &str, hosts: &[Host], vip: SocketAddr, interface: &'static str) -> Result<Self> {
        if name != "keepalived" {
            let flags = [format!("--forward={name}"), format!("--interface={interface}")];
            return Floaters::launch(lab, hosts, vip, |agent| Ok(agent.flag(&flags[0]).flag(&flags[1])))
                .map(Self::Ours);
        }
        let file = lab.dir.join("keepalived.conf");
        let instance = format!("state BACKUP\nnopreempt\ninterface {interface}\nvirtual_router_id 51");
        fs::write(&file, format!("vrrp_instance api {{\n{instance}\nvirtual_ipaddress {{\n{}\n}}\n}}\n", vip.ip()))?;
        let start = |host: &Host| {
            let mut command = host.command("unshare");
            let script =
                r#"mount -t tmpfs none /run; exec keepalived --vrrp --dont-fork --log-console --no-syslog -f "$0""#;
            let process = lab.spawn(
                &format!("keepalived-{}", host.name),
                command.args(["--mount", "sh", "-ec", script]).arg(&file),
            )?;
            Ok((host.clone(), process))
        };
        Ok(Self::Keepalived { nodes: hosts.iter().map(start).collect::<Result<_>>()?, vip, interface })
    }

    fn holds(&self, index: usize) -> Result<bool> {
        match self {
            Self::Ours(floaters) => Ok(floaters.agents[index].metric("floating_vip_held")? == 1.0),
            Self::Keepalived { nodes, vip, interface } => {
                Ok(nodes[index].0.sh(&format!("ip addr show dev {interface}"))?.contains(&format!("{}/", vip.ip())))
            }
        }
    }

    fn holders(&self, but: Option<usize>) -> Vec<usize> {
        (0..3).filter(|&index| Some(index) != but && self.holds(index).unwrap_or(false)).collect()
    }

    /// Waits until one node has held the address for a while.
    fn settle(&mut self) -> Result<usize> {
        if let Self::Ours(floaters) = self {
            floaters.wait_ready()?;
        }
        eventually("one holder", || {
            let before = self.holders(None);
            sleep(Duration::from_millis(fastrand::u64(2000..3000)));
            match before[..] {
                [holder] if self.holders(None) == before => Ok(holder),
                _ => bail!("they are {before:?}"),
            }
        })
    }

    fn signal(&self, index: usize, signal: Signal) -> Result<()> {
        match self {
            Self::Ours(floaters) => floaters.agents[index].process()?.signal(signal),
            // Its child process speaks VRRP.
            Self::Keepalived { nodes, .. } if signal != Signal::SIGTERM => output(Command::new("pkill").args([
                "--signal",
                signal.as_str(),
                "-P",
                &nodes[index].1.id().to_string(),
            ]))
            .map(drop),
            Self::Keepalived { nodes, .. } => nodes[index].1.signal(signal),
        }
    }

    fn remove(self) -> Result<()> {
        match self {
            Self::Ours(floaters) => floaters.remove(),
            Self::Keepalived { nodes, vip, interface } => nodes.into_iter().try_for_each(|(host, process)| {
                drop(process);
                host.sh(&format!("ip addr flush dev {interface} to {}", vip.ip())).map(drop)
            }),
        }
    }
}

struct Bench<'a> {
    lab: &'a Lab,
    hosts: Vec<Host>,
    client: Host,
    name: &'static str,
    table: &'a mut Table,
}

impl<'a> Bench<'a> {
    fn add(&mut self, row: &str, value: f64) {
        self.table.add(row, self.name, value);
    }

    fn start(&self) -> Result<(Group<'a>, usize)> {
        let mut group = Group::start(self.lab, self.name, &self.hosts, FLOATING_VIP, "eth0")?;
        group.settle().map(|holder| (group, holder))
    }

    /// Ten connections to the holder's own apiserver, which no fault on another node need touch.
    fn connect(&self, holder: usize) -> Result<Vec<Connection>> {
        let mut all = Vec::new();
        let is_own = |connection: &Connection| connection.backend == self.hosts[holder].number;
        eventually("ten connections", || {
            all.push(self.lab.connect_within(&self.client, FLOATING_VIP, Duration::from_secs(1))?);
            lb_lab::same(all.iter().filter(|connection| is_own(connection)).count(), 10)
        })?;
        all.retain(is_own);
        Ok(all)
    }

    /// Keeps connections busy for a time, and drops each that fails or waits a second for its answer.
    fn keep_busy(held: &mut Vec<Connection>, duration: Duration) {
        let started = Instant::now();
        while started.elapsed() < duration {
            held.retain_mut(|connection| connection.check().is_ok());
            sleep(Duration::from_millis(100));
        }
    }

    fn cut_by<T>(&mut self, row: &str, holder: usize, seconds: f64, fault: impl FnOnce() -> Result<T>) -> Result<()> {
        let (mut held, fault) = (self.connect(holder)?, fault()?);
        Self::keep_busy(&mut held, Duration::from_secs_f64(seconds));
        drop(fault);
        Self::keep_busy(&mut held, Duration::from_secs(2));
        self.add(&format!("{row}: connections cut, of 10"), (10 - held.len()) as f64);
        Ok(())
    }

    fn unwell_nodes(&mut self) -> Result<()> {
        let (lab, hosts) = (self.lab, self.hosts.clone());
        let (mut group, mut holder) = self.start()?;
        for (row, condition, seconds) in [
            ("A standby is off the LAN for 2.1 s", "", 2.1),
            ("A standby is off the LAN for 5 s", "", 5.0),
            ("A standby loses 60% of its frames for 15 s", "numgen random mod 10 < 6", 15.0),
        ] {
            self.cut_by(row, holder, seconds, || lab.drop_frames(&[&hosts[(holder + 1) % 3]], condition))?;
            holder = group.settle()?;
        }
        group.signal(holder, Signal::SIGSTOP)?;
        sleep(Duration::from_secs(11));
        let successor =
            eventually("a successor", || Ok(*group.holders(Some(holder)).first().ok_or(std::fmt::Error)?))?;
        self.cut_by("The holder wakes after 11 s", successor, 1.0, || group.signal(holder, Signal::SIGCONT))?;

        let holder = group.settle()?;
        self.add(
            "The holder dies silently, s",
            outage(lab, &self.client, FLOATING_VIP, || lab.silence(&hosts[holder]))?,
        );
        let holder = group.settle()?;
        let stop = || {
            group.signal(holder, Signal::SIGTERM)?;
            within(PATIENCE, "it to let go", || lb_lab::same(group.holds(holder).unwrap_or(false), false))?;
            // Its last words are on their way.
            sleep(Duration::from_millis(20));
            lab.silence(&hosts[holder])
        };
        self.add("The holder stops cleanly, and then powers off, s", outage(lab, &self.client, FLOATING_VIP, stop)?);
        group.remove()
    }

    fn odd_fabrics(&mut self) -> Result<()> {
        let (lab, hosts) = (self.lab, self.hosts.clone());
        let port_security = lab.drop_frames(&Vec::from_iter(&hosts), "arp saddr ip 0.0.0.0")?;
        let (group, holder) = self.start()?;
        self.cut_by("The fabric drops ARP from 0.0.0.0", holder, 3.0, || Ok(()))?;
        let answered = (0..10).filter(|_| self.client.sh(&format!("ping -c 1 -W 1 {}", FLOATING_VIP.ip())).is_ok());
        self.add("Pings lost, of 10", (10 - answered.count()) as f64);
        drop(port_security);

        let suppress = |state| {
            lab.switch.sh(&format!("for n in 11 12 13; do bridge link set dev port$n neigh_suppress {state}; done"))
        };
        suppress("on")?;
        self.cut_by("The fabric suppresses ARP", holder, 3.0, || Ok(()))?;
        let (ip, number) = (FLOATING_VIP.ip(), hosts[holder].number);
        lab.switch
            .sh(&format!("ip neigh replace {ip} lladdr 02:00:00:00:00:{number:02x} dev br0 nud noarp extern_learn"))?;
        let (started, fault) = (Instant::now(), lab.silence(&hosts[holder])?);
        let taken = within(PATIENCE, "a successor", || lb_lab::same(group.holders(Some(holder)).is_empty(), false));
        let took = taken.map_or(f64::INFINITY, |()| started.elapsed().as_secs_f64());
        self.add("The fabric answers for a dead holder: until another holds it, s", took);
        group.remove()?;
        drop(fault);
        suppress("off")?;
        lab.switch.sh(&format!("ip neigh del {ip} dev br0"))?;

        let on_all = |script: &str| hosts.iter().try_for_each(|host| host.sh(script).map(drop));
        hosts.iter().try_for_each(|host| host.sysctl("net/ipv4/conf/all/arp_ignore", "1"))?;
        on_all(&format!("ip link add kube-ipvs0 type bridge; ip addr add {ip} dev kube-ipvs0"))?;
        let (group, holder) = self.start()?;
        let took = outage(lab, &self.client, FLOATING_VIP, || lab.silence(&hosts[holder]))?;
        self.add("A Service shares the address, and the holder dies silently, s", took);
        group.remove()?;
        hosts.iter().try_for_each(|host| host.sysctl("net/ipv4/conf/all/arp_ignore", "0"))?;
        on_all("ip link del kube-ipvs0")
    }

    /// `far` is behind `gateway`, and the holder has no route to it.
    fn second_interface(&mut self, gateway: &Host, far: &Host) -> Result<()> {
        let holder = self.hosts[0].clone();
        for (row, setup, client) in [
            ("On a second NIC, a routed client is answered after, s", "ip addr add 198.51.100.2/24 dev lan", far),
            (
                "On a NIC with no address, a client is answered after, s",
                "ip route add 198.51.100.0/24 dev lan",
                gateway,
            ),
        ] {
            holder.sh(&format!(
                "ip link add lan type veth peer name lan netns {}; ip link set lan up; {setup}",
                gateway.path()
            ))?;
            gateway.sh("ip addr add 198.51.100.3/24 dev lan; ip link set lan up")?;
            let (started, group) =
                (Instant::now(), Group::start(self.lab, self.name, &self.hosts[..1], PACKET_VIP, "lan")?);
            let answer = within(PATIENCE, "an answer", || {
                self.lab.connect_within(client, PACKET_VIP, Duration::from_millis(200))
            });
            self.add(row, answer.map_or(f64::INFINITY, |_| started.elapsed().as_secs_f64()));
            group.remove()?;
            holder.sh("ip link del lan")?;
        }
        Ok(())
    }
}

pub fn run(lab: &Lab) -> Result<()> {
    let (mut table, cluster) = (Table::default(), Cluster::start(lab, 3, &[])?);
    let (client, gateway) = (lab.node("client")?, lab.node("gateway")?);
    let far = lab.pod(&gateway, &[&lab.switch])?;
    for (round, name) in CONTESTANTS.repeat(ROUNDS).into_iter().enumerate() {
        let mut bench = Bench { lab, hosts: cluster.hosts(), client: client.clone(), name, table: &mut table };
        bench.unwell_nodes()?;
        if round < CONTESTANTS.len() {
            bench.odd_fabrics()?;
            bench.second_interface(&gateway, &far)?;
        }
    }
    println!("\n{table}");
    Ok(())
}
