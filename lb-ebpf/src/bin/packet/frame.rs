//! One view of a packet for both tc and XDP. Offsets count from the link's header, if there is one.
//!
//! A store follows a successful load of the same bytes, so it fails only when memory runs out. The packet then has a
//! wrong checksum and TCP sends it again, which is why stores return nothing.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM, xdp_md},
    helpers::{
        bpf_l4_csum_replace, bpf_skb_change_head, bpf_skb_change_tail, bpf_skb_load_bytes, bpf_skb_store_bytes,
        bpf_xdp_get_buff_len,
    },
};

use crate::{
    parse::{BARE, ETHERNET, ETHERTYPE},
    rewrite::Sum,
};

pub trait Frame: Copy {
    /// The start and end of the bytes that can be read without a helper.
    fn linear(self) -> (usize, usize);
    fn len(self) -> u32;
    /// The same packet for what only tc can do.
    fn skb(self) -> Option<Skb>;
    /// `T` must be made of integers.
    fn load<T: Default>(self, offset: u32) -> Option<T>;
    fn store<T>(self, offset: u32, value: &T);
    /// Writes bytes whose checksum is the same as that of those they replace.
    fn store_neutral<T>(self, offset: u32, value: &T);
    /// Corrects TCP's checksum for a change of addresses.
    fn correct_pseudo_header(self, tcp: u32, change: Sum);
    /// Writes new ports, and corrects TCP's checksum for them.
    fn store_ports(self, tcp: u32, ports: u32, change: Sum);

    /// The EtherType by the kernel's own record, for a packet that has no Ethernet header.
    #[inline(always)]
    fn protocol(self) -> Option<u16> {
        // SAFETY: the pointer is the program's context.
        self.skb().map(|skb| unsafe { (*skb.0).protocol } as u16)
    }

    /// Reads at a constant offset, without a helper call.
    #[inline(always)]
    fn peek<T: Copy>(self, offset: usize) -> Option<T> {
        let (start, end) = self.linear();
        // SAFETY: the bytes lie inside the packet.
        (start + offset + size_of::<T>() <= end).then(|| unsafe { ((start + offset) as *const T).read() })
    }

    /// Corrects a finished checksum for a change in the bytes that it covers.
    #[inline(always)]
    fn correct(self, offset: u32, change: Sum) {
        if let Some(checksum) = self.load::<u16>(offset) {
            self.store(offset, &change.applied_to(checksum));
        }
    }
}

pub const TCP_CHECKSUM: u32 = 16;

#[derive(Clone, Copy)]
pub struct Skb(pub *mut __sk_buff);

impl Skb {
    #[inline(always)]
    pub fn tc_index(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).tc_index }
    }

    #[inline(always)]
    pub fn set_tc_index(self, value: u32) {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).tc_index = value }
    }

    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).ifindex }
    }

    /// Where the packet entered the node, or zero if it is the node's own.
    #[inline(always)]
    pub fn ingress_ifindex(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).ingress_ifindex }
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).mark }
    }

    /// A redirect needs an Ethernet header, even between two devices that have none. Offsets are void afterwards.
    #[inline(always)]
    pub fn ensure_ethernet(self, link: u32) -> bool {
        if link != BARE {
            return true;
        }
        // SAFETY: the pointer is the program's context.
        let has_room = unsafe { bpf_skb_change_head(self.0, ETHERNET, 0) == 0 };
        if has_room {
            self.store_neutral(ETHERTYPE, &self.protocol().unwrap_or_default());
        }
        has_room
    }

    /// Whether the frame was addressed to this machine. A switch floods others' frames too.
    #[inline(always)]
    pub fn is_for_us(self) -> bool {
        const PACKET_HOST: u32 = 0;
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).pkt_type == PACKET_HOST }
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).priority }
    }

    #[inline(always)]
    pub fn clear_priority(self) {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).priority = 0 }
    }

    /// Such a frame is left to the hook on the VLAN's own interface, which sees it without its tag. A tag that carries
    /// only a priority does not count.
    #[inline(always)]
    pub fn has_vlan(self) -> bool {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).vlan_present != 0 && (*self.0).vlan_tci & 0xfff != 0 }
    }

    #[inline(always)]
    pub fn truncate(self, len: u32) -> bool {
        // SAFETY: the pointer is the program's context.
        unsafe { bpf_skb_change_tail(self.0, len, 0) == 0 }
    }

    /// The kernel knows whether the checksum is finished or left to the NIC, and so which parts of a change apply.
    #[inline(always)]
    pub fn correct_tcp(self, tcp: u32, change: Sum, flags: u32) {
        // SAFETY: the pointer is the program's context.
        unsafe { bpf_l4_csum_replace(self.0, tcp + TCP_CHECKSUM, 0, change.fold().into(), flags.into()) };
    }

    #[inline(always)]
    fn store_with<T>(self, offset: u32, value: &T, flags: u32) {
        // SAFETY: the helper reads exactly the bytes of `value`.
        unsafe { bpf_skb_store_bytes(self.0, offset, (&raw const *value).cast(), size_of::<T>() as u32, flags.into()) };
    }
}

impl Frame for Skb {
    #[inline(always)]
    fn skb(self) -> Option<Skb> {
        Some(self)
    }

    #[inline(always)]
    fn linear(self) -> (usize, usize) {
        // SAFETY: the pointer is the program's context.
        unsafe { ((*self.0).data as usize, (*self.0).data_end as usize) }
    }

    #[inline(always)]
    fn len(self) -> u32 {
        // SAFETY: the pointer is the program's context.
        unsafe { (*self.0).len }
    }

    #[inline(always)]
    fn load<T: Default>(self, offset: u32) -> Option<T> {
        let mut value = T::default();
        // SAFETY: the helper writes exactly the bytes of `value`.
        let status =
            unsafe { bpf_skb_load_bytes(self.0.cast(), offset, (&raw mut value).cast(), size_of::<T>() as u32) };
        (status == 0).then_some(value)
    }

    #[inline(always)]
    fn store<T>(self, offset: u32, value: &T) {
        // Keeps the sum that a NIC took over the whole packet true.
        self.store_with(offset, value, BPF_F_RECOMPUTE_CSUM);
    }

    #[inline(always)]
    fn store_neutral<T>(self, offset: u32, value: &T) {
        self.store_with(offset, value, 0);
    }

    #[inline(always)]
    fn correct_pseudo_header(self, tcp: u32, change: Sum) {
        self.correct_tcp(tcp, change, BPF_F_PSEUDO_HDR);
    }

    #[inline(always)]
    fn store_ports(self, tcp: u32, ports: u32, change: Sum) {
        // The ports and their share of the checksum cancel out in the NIC's sum.
        self.store_neutral(tcp, &ports);
        self.correct_tcp(tcp, change, 0);
    }
}

/// With `FRAGS` a frame may go on past its first buffer, which is where a driver puts the headers.
#[derive(Clone, Copy)]
pub struct XdpFrame<const FRAGS: bool>(pub *mut xdp_md);

impl<const FRAGS: bool> XdpFrame<FRAGS> {
    #[inline(always)]
    fn pointer<T>(self, offset: u32) -> Option<*mut T> {
        // The verifier needs to see a bound, and no header lies this far in.
        let ((start, end), offset) = (self.linear(), core::hint::black_box(offset) as usize & 0x7fff);
        (start + offset + size_of::<T>() <= end).then_some((start + offset) as *mut T)
    }
}

impl<const FRAGS: bool> Frame for XdpFrame<FRAGS> {
    #[inline(always)]
    fn skb(self) -> Option<Skb> {
        None
    }

    #[inline(always)]
    fn linear(self) -> (usize, usize) {
        // SAFETY: the pointer is the program's context.
        unsafe { ((*self.0).data as usize, (*self.0).data_end as usize) }
    }

    #[inline(always)]
    fn len(self) -> u32 {
        let (start, end) = self.linear();
        // SAFETY: the pointer is the program's context.
        if FRAGS { unsafe { bpf_xdp_get_buff_len(self.0) as u32 } } else { (end - start) as u32 }
    }

    #[inline(always)]
    fn load<T: Default>(self, offset: u32) -> Option<T> {
        // SAFETY: the bytes lie inside the packet.
        self.pointer::<T>(offset).map(|pointer| unsafe { pointer.read() })
    }

    #[inline(always)]
    fn store<T>(self, offset: u32, value: &T) {
        if let Some(pointer) = self.pointer::<T>(offset) {
            // SAFETY: the bytes lie inside the packet, and `value` does not.
            unsafe { pointer.copy_from_nonoverlapping(value, 1) };
        }
    }

    #[inline(always)]
    fn store_neutral<T>(self, offset: u32, value: &T) {
        self.store(offset, value);
    }

    #[inline(always)]
    fn correct_pseudo_header(self, tcp: u32, change: Sum) {
        self.correct(tcp + TCP_CHECKSUM, change);
    }

    #[inline(always)]
    fn store_ports(self, tcp: u32, ports: u32, change: Sum) {
        self.store(tcp, &ports);
        self.correct(tcp + TCP_CHECKSUM, change);
    }
}
