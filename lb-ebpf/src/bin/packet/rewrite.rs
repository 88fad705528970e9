//! Changes a packet's bytes and keeps its checksums true.

use lb_common::{Ip, IpPort};

use crate::{
    frame::{Frame, Skb},
    parse::{ACK, Header, RST, TCP},
};

/// A ones' complement sum of words in network byte order, not yet folded.
#[derive(Clone, Copy)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub fn of(words: &[u32]) -> Self {
        Self(words.iter().map(|&word| u64::from(word)).sum())
    }

    /// What replacing `old` by `new` adds to a sum.
    #[inline(always)]
    fn change(old: u32, new: u32) -> Self {
        Self::of(&[!old, new])
    }

    #[inline(always)]
    fn ip_change(old: &Ip, new: &Ip) -> Self {
        Self::of(&[!old.0[0], !old.0[1], !old.0[2], !old.0[3]]) + Self::of(&new.0)
    }

    #[inline(always)]
    pub fn fold(self) -> u16 {
        let sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        let sum = (sum & 0xffff) + (sum >> 16);
        let sum = (sum & 0xffff) + (sum >> 16);
        ((sum & 0xffff) + (sum >> 16)) as u16
    }

    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        !(self + Self(u64::from(!checksum))).fold()
    }
}

impl core::ops::Add for Sum {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

#[inline(always)]
fn ports(src: &IpPort, dst: &IpPort) -> u32 {
    u32::from(src.port.0) | u32::from(dst.port.0) << 16
}

/// Writes new addresses into the IP header at `at`, and returns what that adds to a pseudo-header.
#[inline(always)]
pub fn addresses(frame: impl Frame, at: u32, header: &Header, src: &Ip, dst: &Ip) -> Sum {
    let change = Sum::ip_change(&header.tuple.src.ip, src) + Sum::ip_change(&header.tuple.dst.ip, dst);
    if header.v4 {
        let checksum = change.applied_to((header.third_word >> 16) as u16);
        frame.store_neutral(at + 8, &[header.third_word & 0xffff | u32::from(checksum) << 16, src.0[3], dst.0[3]]);
    } else {
        // One store would need a copy of both on the stack.
        frame.store(at + 8, src);
        frame.store(at + 24, dst);
    }
    change
}

#[inline(always)]
pub fn segment(frame: impl Frame, header: &Header, src: &IpPort, dst: &IpPort) {
    frame.correct_pseudo_header(header.l4, addresses(frame, header.link, header, &src.ip, &dst.ip));
    let (old, new) = (ports(&header.tuple.src, &header.tuple.dst), ports(src, dst));
    if old != new {
        frame.store_ports(header.l4, new, Sum::change(old, new));
    }
}

/// Makes an ICMP error quote a packet from `src` to `dst`, and sends it from `sender` to that packet's source.
/// The quoted TCP checksum stays as it is: it may be cut off, and no receiver reads it.
#[inline(always)]
pub fn too_big(frame: impl Frame, outer: &Header, inner: &Header, sender: &Ip, src: &IpPort, dst: &IpPort) {
    let outer_change = addresses(frame, outer.link, outer, sender, &src.ip);
    let inner_change = addresses(frame, outer.l4 + 8, inner, &src.ip, &dst.ip);
    let new = ports(src, dst);
    frame.store(inner.l4, &new);
    let port_change = Sum::change(ports(&inner.tuple.src, &inner.tuple.dst), new);
    // ICMPv4 has no pseudo-header, and the quoted header's own checksum makes up for its addresses.
    frame.correct(outer.l4 + 2, if outer.v4 { port_change } else { port_change + outer_change + inner_change });
}

/// Turns a segment into the RST that answers it.
#[inline(never)]
pub fn into_reset(skb: Skb, header: &Header) -> bool {
    const LEN: u32 = 20;
    if header.has(RST) || header.fragmented || !skb.truncate(header.l4 + LEN) {
        return false;
    }
    let (src, dst) = (&header.tuple.dst, &header.tuple.src);
    addresses(skb, header.link, header, &src.ip, &dst.ip);
    let ip_len = (header.l4 + LEN - header.link) as u16;
    if header.v4 {
        let Some(old) = skb.load::<u16>(header.link + 2) else { return false };
        skb.store(header.link + 2, &ip_len.to_be());
        skb.correct(header.link + 10, Sum::change(old.into(), ip_len.to_be().into()));
    } else {
        skb.store(header.link + 4, &ip_len.wrapping_sub(40).to_be());
    }
    let (seq, ack, flags) =
        if header.has(ACK) { (header.ack, 0, RST) } else { (0, header.seq.wrapping_add(header.span), RST | ACK) };
    let tcp = [ports(src, dst), seq.to_be(), ack.to_be(), (5 << 28 | u32::from(flags) << 16).to_be(), 0];
    skb.store(header.l4, &tcp);
    let both = if header.v4 { Sum::of(&[src.ip.0[3], dst.ip.0[3]]) } else { Sum::of(&src.ip.0) + Sum::of(&dst.ip.0) };
    skb.correct_pseudo_header(header.l4, both + Sum::of(&[(u32::from(TCP) + LEN).to_be()]));
    skb.correct_tcp(header.l4, Sum::of(&tcp), 0);
    true
}
