//! Where the endpoint does something that no backend can, it keeps its clients or gets them back.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context, Result};
use lb_lab::{Connection, ENDPOINT_NAME, FLOATING_VIP6, Host, Incumbent, Lab, StandIn, eventually};
use socket2::{Domain, Socket, Type};

use crate::{common::*, intercept::*};

crate::scenarios![
    clients_go_back_when_a_firewall_admits_only_the_balancer,
    an_address_that_routes_by_name_is_untouched,
    the_balancers_own_machine_sees_it_fail,
    a_k3s_servers_own_address_is_untouched,
    a_client_that_chose_its_own_way_keeps_it,
];

fn is_at(host: &Host, stream: &TcpStream, endpoint: SocketAddr) -> Result<bool> {
    Ok(!host.sh(&format!("ss -Htn dst {endpoint} sport {}", stream.local_addr()?.port()))?.is_empty())
}

fn clients_go_back_when_a_firewall_admits_only_the_balancer(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let (_host, _nginx) = balancer(lab, ENDPOINT, &addresses(&servers))?;
    let agent = intercepting(lab, &node, &ENDPOINT.to_string(), &addresses(&servers))?.started()?;
    wait_moved(&agent)?;
    let mut held = (0..6).map(|_| connect_through_hook(&agent, ENDPOINT)).collect::<Result<Vec<_>>>()?;

    let hosts: Vec<_> = servers.iter().map(|server| &server.host).collect();
    let _firewall = lab.drop_frames(&hosts, &format!("ip saddr {}", node.v4))?;
    held[..4].iter_mut().try_for_each(|waiting| waiting.begin("GET", "/version", 0))?;
    held.iter_mut().try_for_each(was_reset)?;
    same(reaches(&node, ENDPOINT)?, true)
}

fn an_address_that_routes_by_name_is_untouched(lab: &Lab) -> Result<()> {
    const REGISTRY_NAME: &str = "registry.lab.invalid";
    let (server, node) = stand_in(lab)?;
    let (host, registry) = (lab.host("balancer", 250)?, StandIn::as_balancer(lab, &lab.host("registry", 99)?)?);
    let (apiserver, registry) = (server.host.address(), registry.host.address());
    // Either service may be the one that gets the clients who ask for an unknown name.
    for (name, named, other, telling_name) in [
        (REGISTRY_NAME, registry, apiserver, REGISTRY_NAME),
        (ENDPOINT_NAME, apiserver, registry, "unrelated.apiserver-lb.invalid"),
    ] {
        let file = lab.dir.join("by-name.conf");
        let configuration = format!(
            "defaults\n mode tcp\n timeout connect 30s\n timeout client 1m\n timeout server 1m
            listen shared\n bind {ENDPOINT}\n tcp-request inspect-delay 30s
             tcp-request content accept if {{ req.ssl_hello_type 1 }}
             use-server named if {{ req.ssl_sni -i {name} }}\n server named {named} weight 0\n server other {other}\n"
        );
        fs::write(&file, configuration)?;
        let _haproxy = lab.spawn("haproxy", host.command("haproxy").args(["-db", "-f"]).arg(&file))?;
        eventually("haproxy to listen", || has(&host.sh("ss -Hltn")?, ":6443"))?;
        let names = if name == ENDPOINT_NAME { name.into() } else { format!("{ENDPOINT_NAME} {name}") };
        let agent = intercepting(lab, &node, ENDPOINT_NAME, &[apiserver])?;
        let agent = agent.restricted(with_hosts(lab, &names, &[ENDPOINT])?).started()?;
        has(&wait_endpoint(&agent, "untouched")?, &format!("a client that asks for {telling_name} reaches no"))?;
        same(is_at(&node, &node.enter(|| Ok(TcpStream::connect(ENDPOINT)?))?, ENDPOINT)?, true)?;
    }
    Ok(())
}

/// keepalived moves the address when a check of it fails on the machine that holds it.
fn the_balancers_own_machine_sees_it_fail(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let seeds = [server.host.address()];
    node.sysctl("net/ipv4/ip_nonlocal_bind", "1")?;
    let haproxy = Incumbent::Haproxy.start_on(ENDPOINT, lab, &node, &seeds)?;
    let agent = intercepting(lab, &node, &ENDPOINT.to_string(), &seeds)?.started()?;
    wait_endpoint(&agent, "intercepted")?;

    node.sh(&format!("ip addr add {}/32 dev eth0", ENDPOINT.ip()))?;
    has(&wait_endpoint(&agent, "yielded")?, "this node serves it")?;
    eventually("haproxy to serve", || same(reaches(&node, ENDPOINT)?, true))?;
    drop(haproxy);
    eventually("the check to fail", || has(&error_of(lab.connect(&node, ENDPOINT))?, "refused"))?;

    node.sh(&format!("ip addr del {}/32 dev eth0", ENDPOINT.ip()))?;
    connect_through_hook(&agent, ENDPOINT)?.check()
}

fn a_k3s_servers_own_address_is_untouched(lab: &Lab) -> Result<()> {
    let hosts = [lab.host("cp1", 11)?, lab.host("cp2", 12)?];
    let servers = hosts.iter().map(|host| StandIn::as_k3s_server(lab, host)).collect::<Result<Vec<_>>>()?;
    let (node, first) = (lab.node("node")?, hosts[0].address());
    let agent = intercepting(lab, &node, &first.to_string(), &addresses(&servers))?.started()?;
    has(&wait_endpoint(&agent, "untouched")?, "one k3s server's own address")?;
    same(lab.connect_many(&node, first, 6)?.iter().all(|tunnel| tunnel.backend == 11), true)
}

fn a_client_that_chose_its_own_way_keeps_it(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let (_host, _nginx) = balancer(lab, FLOATING_VIP6, &[server.host.address()])?;
    let agent = intercepting(lab, &node, &FLOATING_VIP6.to_string(), &[server.host.address()])?.started()?;
    connect_through_hook(&agent, FLOATING_VIP6)?;
    let source = SocketAddr::new(node.v6, 0).into();
    type Choice<'a> = (&'a str, &'a (dyn Fn(&Socket) -> std::io::Result<()> + Sync));
    let choices: [Choice; 4] = [
        ("a source address", &|socket| socket.bind(&source)),
        ("an interface", &|socket| socket.bind_device(Some(b"eth0"))),
        ("a mark", &|socket| socket.set_mark(7)),
        ("IPv6 only", &|socket| socket.set_only_v6(true)),
    ];
    let connect = |&(choice, choose): &Choice| {
        let socket = node.enter(|| Ok(Socket::new(Domain::IPV6, Type::STREAM, None)?))?;
        choose(&socket)?;
        socket.connect(&FLOATING_VIP6.into()).context(choice.to_owned())?;
        let connection = lab.handshake(socket.into())?;
        same(is_at(&node, connection.socket(), FLOATING_VIP6)?, true).context(choice.to_owned()).map(|()| connection)
    };
    let mut held: Vec<Connection> = choices.iter().map(connect).collect::<Result<_>>()?;
    eventually("them to be counted", || same(agent.metric("endpoint_older_connections")?, 4.0))?;
    // Any other connection would be moved within this time.
    std::thread::sleep(std::time::Duration::from_secs(5));
    check_all(&mut held)
}
