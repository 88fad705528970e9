//! The socket dataplane: redirects a `connect` to a loopback VIP or an intercepted endpoint, then watches its TCP.
#![no_std]
#![no_main]
#![expect(clippy::needless_borrows_for_generic_args, reason = "by value, a map's keys would be copied on the stack")]
#![expect(unsafe_code, reason = "program contexts and kernel helpers are reached through raw pointers")]

use aya_ebpf::{
    bindings::{
        BPF_F_NO_PREALLOC, BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_RETRANS_CB, BPF_SOCK_OPS_RETRANS_CB_FLAG,
        BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_LISTEN_CB, BPF_SOCK_OPS_TIMEOUT_INIT,
        BPF_TCP_CLOSE, BPF_TCP_CLOSE_WAIT, BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN, BPF_TCP_SYN_SENT,
    },
    helpers::{bpf_bind, bpf_get_current_uid_gid, bpf_get_netns_cookie, bpf_get_socket_cookie},
    macros::{cgroup_sock_addr, map, sock_ops},
    maps::{Array, HashMap, LruHashMap},
    programs::{SockAddrContext, SockOpsContext},
};
use lb_common::{
    Be16, Control, CounterKind, DIRECT_PRIORITY, Ip, IpPort, MAX_VIPS, PlannedVip, SHORT_CONNECTION, SOCKET_FLOWS,
    SocketEntry, SocketFlow, SocketStage, TLS_ALERT, TroubleKind,
};
use lb_ebpf::{
    Families, MILLISECOND, choose, choose_for_endpoint, coarse_now, control, count, entry, find_vip, increment,
    is_attended, now, report, send_event, socket_state, stats,
};

#[map(name = "lb_flows")]
static FLOWS: HashMap<u64, SocketEntry> = HashMap::with_max_entries(SOCKET_FLOWS, BPF_F_NO_PREALLOC);
/// The user who listens on a VIP, as the agent last saw it. This map and the next two are not pinned.
#[map(name = "lb_listeners")]
static LISTENERS: HashMap<IpPort, u32> = HashMap::with_max_entries(MAX_VIPS as u32, 0);
/// When the agent was last told of a new listener.
#[map(name = "lb_listened_at")]
static LISTENED_AT: Array<u64> = Array::with_max_entries(1, 0);
/// The cookies of the sockets that were left to an endpoint on purpose, so that the agent does not try to move them.
#[map(name = "lb_bypassed")]
static BYPASSED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(2048, 0);

/// The cookie of the node's network namespace. A pod's loopback is its own.
#[map(name = "lb_namespace")]
static NODE_NAMESPACE: Array<u64> = Array::with_max_entries(1, 0);
/// The cookie of a socket that the agent has made in that namespace.
#[map(name = "lb_node_socket")]
static NODE_SOCKET: Array<u64> = Array::with_max_entries(1, 0);

/// A denied connect would make client-go list everything again, so the hooks always allow.
const ALLOW: i32 = 1;
const TCP: u32 = 6;
const AF_INET: u32 = 2;
const AF_INET6: u16 = 10;
const ROOT: u32 = 0;
/// The agent waits for longer than this before it looks, and so also finds a listener whose report was left out.
const LISTEN_REPORT_INTERVAL: u64 = 10 * MILLISECOND;

/// Reads a context field. The verifier allows only whole loads at constant offsets, which the optimiser must not merge.
macro_rules! get {
    ($pointer:expr, $($field:tt)+) => {
        // SAFETY: the kernel passes a valid context.
        unsafe { (&raw const (*$pointer).$($field)+).read_volatile() }
    };
}

macro_rules! set {
    ($pointer:expr, $value:expr, $($field:tt)+) => {{
        let value = $value;
        // SAFETY: the kernel passes a valid context, and these fields are writable.
        unsafe { (&raw mut (*$pointer).$($field)+).write_volatile(value) }
    }};
}

macro_rules! get_ip6 {
    ($pointer:expr, $field:ident) => {
        Ip([get!($pointer, $field[0]), get!($pointer, $field[1]), get!($pointer, $field[2]), get!($pointer, $field[3])])
    };
}

#[cgroup_sock_addr(connect4)]
fn lb_connect4(ctx: SockAddrContext) -> i32 {
    redirect::<false>(&ctx);
    ALLOW
}

#[cgroup_sock_addr(connect6)]
fn lb_connect6(ctx: SockAddrContext) -> i32 {
    redirect::<true>(&ctx);
    ALLOW
}

/// Before Linux 5.14 only a program can read a namespace's cookie. The agent then attaches this for one connect.
#[cgroup_sock_addr(connect4)]
fn lb_namespace_of(ctx: SockAddrContext) -> i32 {
    if NODE_SOCKET.get(0) == Some(&cookie(ctx.sock_addr))
        && let Some(namespace) = NODE_NAMESPACE.get_ptr_mut(0)
    {
        // SAFETY: an array's value lives as long as the map, and the helper gets this program's context.
        unsafe { *namespace = bpf_get_netns_cookie(ctx.sock_addr.cast()) };
    }
    ALLOW
}

#[cgroup_sock_addr(getpeername4)]
fn lb_peername4(ctx: SockAddrContext) -> i32 {
    show_vip::<false>(&ctx);
    ALLOW
}

#[cgroup_sock_addr(getpeername6)]
fn lb_peername6(ctx: SockAddrContext) -> i32 {
    show_vip::<true>(&ctx);
    ALLOW
}

#[sock_ops]
fn lb_sockops(ctx: SockOpsContext) -> u32 {
    watch(&ctx);
    ALLOW as u32
}

#[inline(always)]
fn cookie<T>(ctx: *mut T) -> u64 {
    // SAFETY: every caller passes its program's context.
    unsafe { bpf_get_socket_cookie(ctx.cast()) }
}

#[inline(always)]
fn address<const V6: bool>(ctx: &SockAddrContext) -> IpPort {
    let ctx = ctx.sock_addr;
    let ip = if V6 { get_ip6!(ctx, user_ip6) } else { Ip::v4(get!(ctx, user_ip4)) };
    IpPort::new(ip, Be16(get!(ctx, user_port) as u16))
}

#[inline(always)]
fn set_address<const V6: bool>(ctx: &SockAddrContext, to: &IpPort) {
    let ctx = ctx.sock_addr;
    if V6 {
        set!(ctx, to.ip.0[0], user_ip6[0]);
        set!(ctx, to.ip.0[1], user_ip6[1]);
        set!(ctx, to.ip.0[2], user_ip6[2]);
        set!(ctx, to.ip.0[3], user_ip6[3]);
    } else {
        set!(ctx, to.ip.0[3], user_ip4);
    }
    set!(ctx, u32::from(to.port.0), user_port);
}

#[inline(always)]
fn redirect<const V6: bool>(ctx: &SockAddrContext) -> Option<()> {
    let raw = ctx.sock_addr;
    let control = control()?;
    if !control.has_port(Be16(get!(raw, user_port) as u16)) || get!(raw, protocol) != TCP {
        return None;
    }
    let vip = address::<V6>(ctx);
    let planned = find_vip(control, &vip)?;
    // SAFETY: `raw` is this program's context.
    if unsafe { bpf_get_netns_cookie(raw.cast()) } != *NODE_NAMESPACE.get(0)? {
        return None;
    }
    let families = if V6 { Families::Both } else { Families::V4 };
    let backend = *if planned.endpoint_bit() == 0 {
        backend_for_vip(ctx, control, &vip, families)?
    } else {
        backend_for_endpoint(ctx, control, planned, families)?
    };
    let flow = SocketFlow { vip, backend, stage: SocketStage::Chosen as u32, ..SocketFlow::default() };
    let cookie = cookie(raw);
    // A second `connect` on a socket in use fails by itself, and must not replace that socket's record.
    if entry(&FLOWS, &cookie).is_some_and(|entry| entry.flow.stage != SocketStage::Chosen as u32) {
        return None;
    }
    // With the table full the connection still works; it only goes unwatched.
    if FLOWS.insert(&cookie, &SocketEntry { flow, opened_at: coarse_now() }, 0).is_err() {
        count(CounterKind::TableFull);
    }
    set_address::<V6>(ctx, &backend);
    Some(())
}

#[inline(always)]
fn backend_for_vip(
    ctx: &SockAddrContext,
    control: &Control,
    vip: &IpPort,
    families: Families,
) -> Option<&'static IpPort> {
    // SAFETY: `ctx` is this program's context.
    if unsafe { socket_state(ctx.sock_addr.cast(), &IpPort::new(vip.ip, Be16(0)), vip) } == BPF_TCP_LISTEN
        && listener_wins(vip)
    {
        count(CounterKind::Shadowed);
        return None;
    }
    let backend = choose(control, families, false);
    if backend.is_none() {
        count(CounterKind::NoBackend);
    }
    backend
}

/// A listener of root's gets every connection. Any other gets only those of its own user, so that no user can cut the
/// node off, and an apiserver's calls to itself never reach a peer, whoever runs it.
#[inline(always)]
fn listener_wins(vip: &IpPort) -> bool {
    match entry(&LISTENERS, vip) {
        Some(&mut user) => user == ROOT || user == bpf_get_current_uid_gid() as u32,
        // An agent learns of a new listener within moments. Without one, it may be the balancer that replaces us.
        None => !is_attended(coarse_now()),
    }
}

#[inline(always)]
fn backend_for_endpoint(
    ctx: &SockAddrContext,
    control: &Control,
    planned: &PlannedVip,
    families: Families,
) -> Option<&'static IpPort> {
    let socket = get!(ctx.sock_addr, __bindgen_anon_1.sk);
    if get!(socket, priority) == DIRECT_PRIORITY {
        return None;
    }
    let backend = choose_for_endpoint(control, families, planned.endpoint_bit())?;
    if planned.outlives_agent() {
        return Some(backend);
    }
    // A client that has chosen its own way to the endpoint may have none to a backend.
    let has_source = get!(socket, src_ip4) != 0 || get_ip6!(socket, src_ip6) != Ip([0; 4]);
    let has_own_route = has_source || get!(socket, bound_dev_if) != 0 || get!(socket, mark) != 0;
    let (is_attended, changes_family) = (is_attended(coarse_now()), backend.ip.is_v4() != planned.address.ip.is_v4());
    if has_own_route || (is_attended && changes_family && !prepare_for_ipv4(ctx)) {
        let _ = BYPASSED.insert(&cookie(ctx.sock_addr), &0, 0);
        return None;
    }
    is_attended.then_some(backend)
}

/// Binds an IPv6 socket to `::ffff:0.0.0.0`, which restricts nothing but the family. The kernel refuses that if the
/// socket has `IPV6_V6ONLY`, and a program has no other way to read that option.
#[inline(always)]
fn prepare_for_ipv4(ctx: &SockAddrContext) -> bool {
    #[repr(C)]
    struct SockAddrIn6 {
        family: u16,
        port: u16,
        flow_info: u32,
        ip: Ip,
        scope: u32,
    }
    let mut any = SockAddrIn6 { family: AF_INET6, port: 0, flow_info: 0, ip: Ip::v4(0), scope: 0 };
    // SAFETY: `ctx` is this program's context, and the address has the length that is given.
    unsafe { bpf_bind(ctx.sock_addr, (&raw mut any).cast(), size_of::<SockAddrIn6>() as i32) == 0 }
}

/// Only the agent can find out whose a listener is.
#[inline(always)]
fn report_listener(ctx: &SockOpsContext) -> Option<()> {
    if !control()?.has_port(Be16::new(get!(ctx.ops, local_port) as u16)) {
        return None;
    }
    // SAFETY: an array's value lives as long as the map.
    let (reported_at, now) = (unsafe { &mut *LISTENED_AT.get_ptr_mut(0)? }, now());
    if now >= reported_at.wrapping_add(LISTEN_REPORT_INTERVAL) {
        *reported_at = now;
        send_event(&IpPort::default(), TroubleKind::Listen);
    }
    Some(())
}

#[inline(always)]
fn show_vip<const V6: bool>(ctx: &SockAddrContext) -> Option<()> {
    let peer = address::<V6>(ctx);
    if control()?.has_port(peer.port) {
        let flow = &entry(&FLOWS, &cookie(ctx.sock_addr))?.flow;
        if flow.backend == peer {
            set_address::<V6>(ctx, &flow.vip);
        }
    }
    Some(())
}

/// What a connection's end says about its backend.
#[inline(always)]
fn sign_at_close(ctx: &SockOpsContext) -> Option<TroubleKind> {
    let ops = ctx.ops;
    let (former_state, segments) = (ctx.arg(0), get!(ops, segs_in));
    if former_state == BPF_TCP_SYN_SENT {
        // An ICMP error cannot be told from the client giving up.
        return Some(if segments > 0 { TroubleKind::Refusal } else { TroubleKind::Failure });
    }
    if get!(ops, data_segs_in) == 0 {
        // A client that only connects and closes has had nothing but the SYN-ACK, or has left by a FIN.
        let was_reset = former_state == BPF_TCP_ESTABLISHED && segments > 1;
        return (was_reset || get!(ops, data_segs_out) > 0).then_some(TroubleKind::Failure);
    }
    if get!(ops, bytes_received) == u64::from(TLS_ALERT) {
        return Some(TroubleKind::Failure);
    }
    (get!(ops, bytes_acked) < u64::from(SHORT_CONNECTION)).then_some(TroubleKind::ShortConnection)
}

#[inline(always)]
fn watch(ctx: &SockOpsContext) -> Option<()> {
    let ops = ctx.ops;
    let op = ctx.op();
    if op == BPF_SOCK_OPS_TCP_LISTEN_CB {
        return report_listener(ctx);
    }
    let closing = op == BPF_SOCK_OPS_STATE_CB && ctx.arg(1) == BPF_TCP_CLOSE;
    let got_fin = op == BPF_SOCK_OPS_STATE_CB && ctx.arg(1) == BPF_TCP_CLOSE_WAIT;
    if !closing
        && !got_fin
        && !matches!(op, BPF_SOCK_OPS_TIMEOUT_INIT | BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB | BPF_SOCK_OPS_RETRANS_CB)
    {
        return None;
    }
    let port = Be16((get!(ops, remote_port) >> 16) as u16);
    if !control()?.has_port(port) {
        return None;
    }
    let cookie = cookie(ops);
    let flow = &mut entry(&FLOWS, &cookie)?.flow;
    let backend = flow.backend;
    if closing {
        if let Some(sign) = sign_at_close(ctx) {
            report(&backend, sign);
        }
        let counted = flow.stage != SocketStage::Chosen as u32;
        if FLOWS.remove(&cookie).is_ok() && counted {
            increment(&mut stats(&backend)?.closed);
        }
    } else if got_fin {
        // The count includes the FIN.
        if get!(ops, data_segs_in) == 0 || get!(ops, bytes_received) == u64::from(TLS_ALERT) + 1 {
            report(&backend, TroubleKind::Failure);
        }
    } else if op == BPF_SOCK_OPS_RETRANS_CB {
        let is_syn = flow.stage == SocketStage::Connecting as u32;
        report(&backend, if is_syn { TroubleKind::UnansweredSyn } else { TroubleKind::Retransmission });
    } else if op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB {
        flow.receive_base = get!(ops, rcv_nxt).wrapping_sub(get!(ops, bytes_received) as u32);
        flow.stage = SocketStage::Established as u32;
    } else if flow.stage == SocketStage::Chosen as u32 {
        // Both are read first: loads in two branches are merged into one at a computed offset, which is not allowed.
        let v4 = (Ip::v4(get!(ops, remote_ip4)), Ip::v4(get!(ops, local_ip4)));
        let v6 = (get_ip6!(ops, remote_ip6), get_ip6!(ops, local_ip6));
        let (remote, local) = if get!(ops, family) == AF_INET { v4 } else { v6 };
        if IpPort::new(remote, port) != backend {
            // The redirected connect failed early, and the socket now goes somewhere else.
            return FLOWS.remove(&cookie).ok();
        }
        flow.client = IpPort::new(local, Be16::new(get!(ops, local_port) as u16));
        flow.isn = get!(ops, snd_una);
        flow.stage = SocketStage::Connecting as u32;
        increment(&mut stats(&backend)?.opened);
        report(&backend, TroubleKind::Connect);
        ctx.set_cb_flags((ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RETRANS_CB_FLAG) as i32).ok()?;
    }
    Some(())
}
