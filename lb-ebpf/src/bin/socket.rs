//! The socket dataplane: redirects a `connect` to a loopback VIP or an intercepted endpoint, then watches its TCP.
#![no_std]
#![no_main]
#![expect(clippy::needless_borrows_for_generic_args, reason = "by value, a map's keys would be copied on the stack")]
#![expect(unsafe_code, reason = "program contexts and kernel helpers are reached through raw pointers")]

use aya_ebpf::{
    Global,
    bindings::{
        BPF_F_NO_PREALLOC, BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_RETRANS_CB, BPF_SOCK_OPS_RETRANS_CB_FLAG,
        BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TIMEOUT_INIT, BPF_TCP_CLOSE,
        BPF_TCP_CLOSE_WAIT, BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN, BPF_TCP_SYN_SENT,
    },
    helpers::{bpf_get_netns_cookie, bpf_get_socket_cookie},
    macros::{cgroup_sock_addr, map, sock_ops},
    maps::HashMap,
    programs::{SockAddrContext, SockOpsContext},
};
use lb_common::{
    Be16, Control, CounterKind, DIRECT_PRIORITY, Endpoint, Ip, SHORT_CONNECTION, SOCKET_FLOWS, SocketEntry, SocketFlow,
    SocketStage, TLS_ALERT, TroubleKind,
};
use lb_ebpf::{
    Families, choose, choose_for_endpoint, coarse_now, control, count, endpoint_bit, entry, increment, report,
    socket_state, stats,
};

#[map(name = "lb_flows")]
static FLOWS: HashMap<u64, SocketEntry> = HashMap::with_max_entries(SOCKET_FLOWS, BPF_F_NO_PREALLOC);

/// The cookie of the node's network namespace. A pod's loopback is its own.
#[unsafe(no_mangle)]
static NODE_NAMESPACE: Global<u64> = Global::new(0);

/// A denied connect would make client-go list everything again, so the hooks always allow.
const ALLOW: i32 = 1;
const TCP: u32 = 6;
const AF_INET: u32 = 2;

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
fn address<const V6: bool>(ctx: &SockAddrContext) -> Endpoint {
    let ctx = ctx.sock_addr;
    let ip = if V6 { get_ip6!(ctx, user_ip6) } else { Ip::v4(get!(ctx, user_ip4)) };
    Endpoint::new(ip, Be16(get!(ctx, user_port) as u16))
}

#[inline(always)]
fn set_address<const V6: bool>(ctx: &SockAddrContext, to: &Endpoint) {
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
    let endpoint = endpoint_bit(control, &vip)?;
    // SAFETY: `raw` is this program's context.
    if unsafe { bpf_get_netns_cookie(raw.cast()) } != NODE_NAMESPACE.load() {
        return None;
    }
    let families = if V6 { Families::Both } else { Families::V4 };
    let backend = *if endpoint == 0 {
        backend_for_vip(ctx, control, &vip, families)?
    } else {
        let socket = get!(raw, __bindgen_anon_1.sk);
        if get!(socket, priority) == DIRECT_PRIORITY {
            return None;
        }
        choose_for_endpoint(control, families, endpoint)?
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
    vip: &Endpoint,
    families: Families,
) -> Option<&'static Endpoint> {
    // A real listener wins: an apiserver's calls to itself must never reach a peer.
    // SAFETY: `ctx` is this program's context.
    if unsafe { socket_state(ctx.sock_addr.cast(), &Endpoint::new(vip.ip, Be16(0)), vip) } == BPF_TCP_LISTEN {
        count(CounterKind::Shadowed);
        return None;
    }
    let backend = choose(control, families, false);
    if backend.is_none() {
        count(CounterKind::NoBackend);
    }
    backend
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
        report(&backend, TroubleKind::Retransmission);
    } else if op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB {
        flow.receive_base = get!(ops, rcv_nxt).wrapping_sub(get!(ops, bytes_received) as u32);
        flow.stage = SocketStage::Established as u32;
    } else if flow.stage == SocketStage::Chosen as u32 {
        // Both are read first: loads in two branches are merged into one at a computed offset, which is not allowed.
        let v4 = (Ip::v4(get!(ops, remote_ip4)), Ip::v4(get!(ops, local_ip4)));
        let v6 = (get_ip6!(ops, remote_ip6), get_ip6!(ops, local_ip6));
        let (remote, local) = if get!(ops, family) == AF_INET { v4 } else { v6 };
        if Endpoint::new(remote, port) != backend {
            // The redirected connect failed early, and the socket now goes somewhere else.
            return FLOWS.remove(&cookie).ok();
        }
        flow.client = Endpoint::new(local, Be16::new(get!(ops, local_port) as u16));
        flow.isn = get!(ops, snd_una);
        flow.stage = SocketStage::Connecting as u32;
        increment(&mut stats(&backend)?.opened);
        report(&backend, TroubleKind::Connect);
        ctx.set_cb_flags((ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RETRANS_CB_FLAG) as i32).ok()?;
    }
    Some(())
}
