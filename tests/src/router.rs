//! The lab's switch as a router, with a client behind it, and real BGP speakers to run there or on a node.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Host, Lab, PACKET_VIP, PACKET_VIP6, Process, eventually, same};

/// The addresses that routers carry. They are in no subnet of the lab's, and the apiservers' certificates name them.
pub const ROUTED_VIPS: [std::net::SocketAddr; 2] = [PACKET_VIP, PACKET_VIP6];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Bird,
    Frr,
}

/// What a router is told about one of its neighbours.
#[derive(Clone, Debug)]
pub struct Neighbour {
    pub ip: IpAddr,
    pub asn: u32,
    pub password: Option<&'static str>,
    pub multihop: bool,
}

impl Neighbour {
    /// One for each family of each host.
    pub fn of(hosts: &[Host], asn: u32, password: Option<&'static str>) -> Vec<Self> {
        hosts.iter().flat_map(|host| [host.v4, host.v6]).map(|ip| Self { ip, asn, password, multihop: false }).collect()
    }
}

/// A running daemon. Dropping it kills that.
pub struct Speaker {
    _processes: Vec<Process>,
}

impl Speaker {
    pub fn start(lab: &Lab, host: &Host, daemon: Daemon, configuration: &str) -> Result<Self> {
        // FRR has its directories compiled in.
        const FRR: &str = r#"mount -t tmpfs none /var/tmp; mount --bind "$1" /run; cd /run; shift; exec "$@""#;
        let name = format!("{daemon:?}-{}", host.name).to_lowercase();
        let dir = lab.dir.join(format!("{name}-{:04x}", fastrand::u16(..)));
        fs::create_dir_all(dir.join("frr"))?;
        if daemon == Daemon::Bird {
            fs::write(dir.join("bird.conf"), format!("log stderr all;\n{configuration}"))?;
            let mut bird = host.command("bird");
            bird.current_dir(&dir).args(["-f", "-c", "bird.conf", "-s", "bird.ctl"]);
            return Ok(Self { _processes: vec![lab.spawn(&name, &mut bird)?] });
        }
        host.sh(&format!("chown -R frr:frr {}", dir.display()))?;
        let mut processes = Vec::new();
        for (program, text) in [("zebra", ""), ("bgpd", configuration)] {
            fs::write(dir.join(program), text)?;
            let mut command = host.command("unshare");
            command.args(["--mount", "sh", "-ec", FRR, "sh"]).arg(&dir).arg(format!("/usr/lib/frr/{program}"));
            processes.push(lab.spawn(&name, command.args(["-f", &format!("/run/{program}"), "-P0", "--log=stdout"]))?);
            eventually(&format!("{program} to start"), || Ok(fs::metadata(dir.join(format!("frr/{program}.vty")))?))?;
        }
        Ok(Self { _processes: processes })
    }
}

pub struct Router<'a> {
    lab: &'a Lab,
    pub host: Host,
    /// It reaches the lab's network only through the router.
    pub client: Host,
}

impl<'a> Router<'a> {
    pub const ASN: u32 = 64_500;
    /// The router offers its neighbours this route, which none of our agents may install.
    pub const OFFERED: &'static str = "198.51.100.128/25";

    /// Gives `hosts` their default routes.
    pub fn new(lab: &'a Lab, hosts: &[Host]) -> Result<Self> {
        let (host, client) = (lab.switch.clone(), Host::new("far", 2, "203.0.113.2", "2001:db8:200::2")?);
        for (name, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/fib_multipath_hash_policy", "1"),
            ("ipv6/fib_multipath_hash_policy", "1"),
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/br0/send_redirects", "0"),
            // A node's replies come from the VIP for a moment after its route has gone.
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/br0/rp_filter", "0"),
        ] {
            host.sysctl(&format!("net/{name}"), value)?;
        }
        host.sh(&format!(
            "ip link add far type veth peer name eth0 netns {}; ip link set far up
             ip addr add 203.0.113.1/24 dev far; ip addr add 2001:db8:200::1/64 dev far nodad",
            client.path()
        ))?;
        client.sh(
            "ip addr add 203.0.113.2/24 dev eth0; ip addr add 2001:db8:200::2/64 dev eth0 nodad; ip link set eth0 up
                   ip route add default via 203.0.113.1; ip route add default via 2001:db8:200::1",
        )?;
        for node in hosts {
            node.sh("ip route add default via 192.0.2.1; ip route add default via 2001:db8::1")?;
        }
        Ok(Self { lab, host, client })
    }

    /// Starts a daemon that takes each neighbour's own family, with ECMP. `extra` goes into FRR's `router bgp`.
    pub fn speak(&self, daemon: Daemon, neighbours: &[Neighbour], extra: &str) -> Result<Speaker> {
        // A killed daemon leaves its routes behind.
        self.host.sh("ip nexthop flush; for family in -4 -6; do ip $family route flush proto bird; done")?;
        let configuration = match daemon {
            Daemon::Bird => bird_configuration(neighbours),
            Daemon::Frr => frr_configuration(neighbours, extra),
        };
        let speaker = Speaker::start(self.lab, &self.host, daemon, &configuration)?;
        eventually("the router to listen", || crate::has(&self.host.sh("ss -Htln")?, ":179"))?;
        Ok(speaker)
    }

    /// The nodes that the kernel sends an address's traffic to, by the last byte of their MAC or IP address.
    pub fn next_hops(&self, vip: IpAddr) -> Result<Vec<u8>> {
        let family = if vip.is_ipv4() { "-4" } else { "-6" };
        let routes: Value = serde_json::from_str(&self.host.sh(&format!("ip -j {family} route show {vip}"))?)?;
        let hops = routes[0]["nexthops"].as_array().map_or(vec![&routes[0]], |hops| hops.iter().collect());
        let number = |gateway: &str| {
            let last = gateway.rsplit(['.', ':']).next().context("no address")?;
            anyhow::Ok(if gateway.starts_with("fe80") { u8::from_str_radix(last, 16)? } else { last.parse()? })
        };
        let mut numbers =
            hops.iter().filter_map(|hop| hop["gateway"].as_str()).map(number).collect::<Result<Vec<_>>>()?;
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Waits until the traffic of both of [`ROUTED_VIPS`] goes to exactly these nodes.
    pub fn wait_for(&self, nodes: &[u8]) -> Result<()> {
        eventually(&format!("the routes to lead to {nodes:?}"), || {
            ROUTED_VIPS.iter().try_for_each(|vip| same(self.next_hops(vip.ip())?, nodes))
        })
    }

    /// The flags that have an agent announce both of [`ROUTED_VIPS`] to this router. `options` end each peer.
    pub fn flags(asn: u32, options: &str) -> Vec<String> {
        let mut flags = vec![format!("--floating-vip={PACKET_VIP},{PACKET_VIP6}"), "--announce=bgp".into()];
        flags.push(format!("--bgp-asn={asn}"));
        flags.extend(["192.0.2.1", "2001:db8::1"].map(|ip| format!("--bgp-peer={ip},asn={}{options}", Self::ASN)));
        flags
    }
}

fn bird_configuration(neighbours: &[Neighbour]) -> String {
    let mut text = format!(
        "router id 192.0.2.1;
        protocol device {{ }}
        protocol direct {{ ipv4; ipv6; }}
        protocol static {{ ipv4; route {} blackhole; }}
        protocol kernel {{ merge paths on; ipv4 {{ export where source = RTS_BGP; }}; }}
        protocol kernel {{ merge paths on; ipv6 {{ export where source = RTS_BGP; }}; }}\n",
        Router::OFFERED
    );
    for Neighbour { ip, asn, password, multihop } in neighbours {
        text += &format!(
            "protocol bgp {{ local as {}; neighbor {ip} as {asn}; passive; error wait time 1, 2; {} {}
                {} {{ import all; export where source = RTS_STATIC; }}; }}\n",
            Router::ASN,
            if *multihop { "multihop;" } else { "direct;" },
            password.map(|password| format!("password \"{password}\";")).unwrap_or_default(),
            if ip.is_ipv4() { "ipv4" } else { "ipv6" },
        );
    }
    text
}

fn frr_configuration(neighbours: &[Neighbour], extra: &str) -> String {
    let mut text = format!(
        "router bgp {}\n bgp router-id 192.0.2.1\n no bgp ebgp-requires-policy\n no bgp default ipv4-unicast
         no bgp network import-check\n {extra}\n",
        Router::ASN
    );
    for Neighbour { ip, asn, password, multihop } in neighbours {
        text += &format!(" neighbor {ip} remote-as {asn}\n neighbor {ip} passive\n");
        text += &password.map(|password| format!(" neighbor {ip} password {password}\n")).unwrap_or_default();
        if *multihop {
            text += &format!(" neighbor {ip} ebgp-multihop\n");
        }
        let family = if ip.is_ipv4() { "ipv4" } else { "ipv6" };
        text += &format!(" address-family {family} unicast\n neighbor {ip} activate\n exit-address-family\n");
    }
    text + &format!(" address-family ipv4 unicast\n network {}\n exit-address-family\n", Router::OFFERED)
}
