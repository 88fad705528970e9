//! Telling the connect hook which network namespace is the node's. Until then it redirects nothing.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, MapData};
use socket2::{Domain, Socket, Type};

use crate::{
    dataplane::ebpf::load::Programs,
    host::cgroup::Cgroup,
    sys::{
        bpf::{AttachType, Link},
        raw,
    },
};

pub fn tell_hook(programs: &mut Programs, cgroup: &Cgroup) -> Result<()> {
    let mut namespace: Array<MapData, u64> = programs.take_map("lb_namespace")?;
    match raw::namespace_cookie() {
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {
            connect_under_hook(programs, cgroup)?;
            let path = cgroup.path.display();
            ensure!(namespace.get(&0, 0)? != 0, "the agent does not run in the cgroup {path}");
            Ok(())
        }
        cookie => Ok(namespace.set(0, cookie.context("cannot read the network namespace's cookie")?, 0)?),
    }
}

/// Before Linux 5.14 only a program can read the cookie, so one notes it during a connect of our own.
fn connect_under_hook(programs: &mut Programs, cgroup: &Cgroup) -> Result<()> {
    const PROGRAM: &str = "lb_namespace_of";
    programs.load(&[PROGRAM])?;
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    programs.take_map::<Array<MapData, u64>>("lb_node_socket")?.set(0, socket.cookie()?, 0)?;
    let _link = Link::create(programs.fd(PROGRAM)?, cgroup.fd(), AttachType::BPF_CGROUP_INET4_CONNECT, 0)
        .with_context(|| format!("cannot attach {PROGRAM} to {}", cgroup.path.display()))?;
    // Connecting a UDP socket sends nothing, and the hook runs whether or not it succeeds.
    let _ = socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, 9)).into());
    Ok(())
}
