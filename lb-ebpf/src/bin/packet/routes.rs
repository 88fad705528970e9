//! Sends each client's segments the way that its direct connection would go, and its replies in where it expects them.
//!
//! The kernel has routed the segment to the VIP. We route it again to the backend, by its source and by where it came
//! from, so that routing rules and multipath routes apply. The answer is kept for a moment.

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_NOT_FWDED, BPF_FIB_LKUP_RET_SUCCESS, bpf_redir_neigh,
    },
    helpers::{bpf_fib_lookup, bpf_redirect_neigh},
};
use lb_common::{Be16, Control, FlowEntry, FlowRoute, Ip, IpPort};
use lb_ebpf::{backend_info, random};

use crate::{
    frame::{Frame, Skb},
    parse::{ETHERNET, Header, TCP},
    tcp,
    verdict::{LEFT, Verdict, deliver},
};

/// The routes are asked once in two to this power of nanoseconds, which is 67 ms: sooner than TCP sends anything again.
const EPOCH_BITS: u32 = 26;
const LOOPBACK: u32 = 1;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const BPF_FIB_LOOKUP_MARK: u32 = 1 << 5;

/// The kernel's `bpf_fib_lookup`, without its unions. An IPv4 address takes the first word of its field.
#[derive(Default)]
#[repr(C)]
struct Lookup {
    family: u8,
    protocol: u8,
    ports: [Be16; 2],
    length: u16,
    /// Where the packet comes from, and afterwards where it leaves.
    ifindex: u32,
    tos: u32,
    src: Ip,
    /// The destination, and afterwards the next hop.
    dst: Ip,
    table: u32,
    /// The mark in the first word, and afterwards the source and the destination of the frame.
    macs: [u32; 3],
}

impl Lookup {
    /// Returns the kernel's answer, which is negative for an error.
    #[inline(never)]
    fn run(&mut self, skb: Skb, src: &IpPort, dst: &IpPort, from: u32) -> i32 {
        let v4 = dst.ip.is_v4();
        let field = |ip: &Ip| if v4 { Ip([ip.0[3], 0, 0, 0]) } else { *ip };
        let (family, ports, mark) = (if v4 { AF_INET } else { AF_INET6 }, [src.port, dst.port], skb.mark());
        let (src, dst, macs) = (field(&src.ip), field(&dst.ip), [mark, 0, 0]);
        // The length is small, because the VIP's route has already limited the segment's.
        *self = Self { family, protocol: TCP, ports, length: 60, ifindex: from, tos: 0, src, dst, table: 0, macs };
        // SAFETY: the struct has the layout and the size of the kernel's.
        let mut ask = |flags| unsafe { bpf_fib_lookup(skb.0.cast(), (&raw mut *self).cast(), 64, flags) as i32 };
        // Before Linux 6.10 the mark cannot be given.
        match if mark == 0 { -1 } else { ask(BPF_FIB_LOOKUP_MARK) } {
            ..0 => ask(0),
            answer => answer,
        }
    }
}

/// A routed client that arrives on an interface without our hook is forwarded here by the kernel, as a pod is.
#[inline(always)]
pub fn is_masqueraded(header: &Header, control: &Control) -> bool {
    header.from_lan
        || header.tuple.src.ip == control.home(header.v4).source
        || (control.lan == Control::ANY_INTERFACE && control.is_floating(&header.tuple.dst.ip))
}

/// Where a translated flow's segment goes. `seen_before` is when the client sent the one before it.
#[inline(always)]
pub fn toward_backend(
    skb: Skb,
    header: &Header,
    control: &Control,
    entry: &mut FlowEntry,
    seen_before: u64,
) -> Verdict {
    let is_due = entry.route.exit == 0 || (entry.flow.seen_at ^ seen_before) >> EPOCH_BITS != 0;
    if is_due && find_route(skb, header, control, entry) == Verdict::REDIRECTED {
        return Verdict::REDIRECTED;
    }
    let route = &entry.route;
    if route.has_macs == 0 || route.exit != skb.ifindex() {
        return Verdict(route.exit);
    }
    // It is on the right interface already, and is spared a second pass through it.
    skb.store_neutral(0, &route.macs);
    Verdict::GO_ON
}

#[inline(never)]
fn find_route(skb: Skb, header: &Header, control: &Control, entry: &mut FlowEntry) -> Verdict {
    (entry.route.exit, entry.route.has_macs) = (0, 0);
    note_home(skb, header, control, &mut entry.route);
    let verdict = find_exit(skb, header, control, entry);
    if verdict != Verdict::REDIRECTED {
        entry.route.exit = verdict.0;
    }
    verdict
}

#[inline(always)]
fn note_home(skb: Skb, header: &Header, control: &Control, route: &mut FlowRoute) {
    if header.from_lan || skb.ifindex() == control.home(header.v4).ifindex {
        route.home = 0;
    } else {
        (route.home_mac, route.home) = (own_mac(skb, header), skb.ifindex());
    }
}

/// The address of the interface that a frame is leaving by.
#[inline(always)]
fn own_mac(skb: Skb, header: &Header) -> [u8; 6] {
    if header.link == ETHERNET { skb.load(6).unwrap_or_default() } else { [0; 6] }
}

#[inline(always)]
fn find_exit(skb: Skb, header: &Header, control: &Control, FlowEntry { flow, route, .. }: &mut FlowEntry) -> Verdict {
    let Some(info) = backend_info(&flow.wire.dst) else { return Verdict::DROP };
    if info.local != 0 {
        return Verdict::TO_NODE;
    }
    let is_pods = skb.ingress_ifindex() != 0 && !is_masqueraded(header, control);
    let (mut lookup, wire) = (Lookup::default(), &flow.wire);
    // The kernel answers only on a node that forwards packets.
    let answer = lookup.run(skb, &wire.src, &wire.dst, if is_pods { skb.ingress_ifindex() } else { LOOPBACK }) as u32;
    let exit = if matches!(answer, BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH) { lookup.ifindex } else { 0 };

    // What led such a client here may be lost to us: masquerading has replaced its source, or its socket is bound to
    // the interface. The next hop that it was given for the VIP is then the best guess.
    if route.home != 0 && exit != route.home && (exit == 0 || is_own(skb, &wire.src)) {
        return Verdict::GO_ON;
    }
    if exit == 0 || (exit != info.ifindex && control.home(header.v4).is_only != 0) {
        // With no route the index is zero, which drops the packet.
        return Verdict(info.ifindex);
    }
    if answer == BPF_FIB_LKUP_RET_SUCCESS && exit == skb.ifindex() && header.link == ETHERNET && !header.from_lan {
        (route.exit, route.macs, route.has_macs) = (exit, crate::hops::swapped(lookup.macs), 1);
        // A later segment goes through the kernel's neighbour cache, which then knows that the entry is in use.
        if header.opens() {
            return Verdict(exit);
        }
    }
    // Left to itself, the redirect would look for the next hop without regard to where the packet came from. On an IPv6
    // multipath route, older kernels may even pick the gateway of another interface.
    let mut next_hop = [lookup.family.into(), lookup.dst.0[0], lookup.dst.0[1], lookup.dst.0[2], lookup.dst.0[3]];
    if !skb.ensure_ethernet(header.link) {
        return Verdict::DROP;
    }
    skb.set_tc_index(LEFT);
    // SAFETY: the array has the layout and the size of the kernel's struct.
    unsafe { bpf_redirect_neigh(exit, (&raw mut next_hop).cast(), size_of::<bpf_redir_neigh>() as i32, 0) };
    Verdict::REDIRECTED
}

/// Whether an address is one of the node's own.
#[inline(always)]
fn is_own(skb: Skb, address: &IpPort) -> bool {
    let (first, second, port) = address.to_registers();
    lb_is_own(skb.0, first, second, port) != 0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_is_own(skb: *mut __sk_buff, first: u64, second: u64, port: u32) -> u32 {
    let address = &IpPort::from_registers(first, second, port);
    (Lookup::default().run(Skb(skb), address, address, LOOPBACK) == BPF_FIB_LKUP_RET_NOT_FWDED as i32).into()
}

/// Brings a reply in on the interface that the client's rules lead out of, as a strict `rp_filter` demands.
#[inline(never)]
pub fn toward_own_home(skb: Skb, header: &Header, entry: &FlowEntry) -> Verdict {
    // The rules may have changed since a quiet client last sent, so half of what comes again takes the usual way.
    if header.span > 0 && tcp::is_sent_again(&entry.flow, header) && random() & 1 == 0 {
        Verdict::TO_NODE
    } else if skb.ingress_ifindex() == entry.route.home {
        Verdict::GO_ON
    } else {
        deliver(skb, header, entry.route.home, &entry.route.home_mac)
    }
}

/// The same for a segment that has been turned into its own answer.
#[inline(always)]
pub fn back_to_sender(skb: Skb, header: &Header, control: &Control) -> Verdict {
    if header.from_lan {
        Verdict::TO_CLIENT
    } else if skb.ifindex() == control.home(header.v4).ifindex {
        Verdict::TO_NODE
    } else {
        deliver(skb, header, skb.ifindex(), &own_mac(skb, header))
    }
}
