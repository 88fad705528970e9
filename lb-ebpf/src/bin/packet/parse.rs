//! Reads the headers that translation needs. Whatever is malformed is not ours, and goes on untouched.

use lb_common::{Be16, Control, Ip, IpPort, Tuple};

use crate::frame::Frame;

/// The length of the link's header: Ethernet's, or that of a device such as WireGuard's.
pub const ETHERNET: u32 = 14;
pub const BARE: u32 = 0;
pub const ETHERTYPE: u32 = 12;
const IPV4: u16 = 0x0800_u16.to_be();
const IPV6: u16 = 0x86dd_u16.to_be();

pub const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
const MAX_EXTENSION_HEADERS: usize = 6;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Segment,
    /// A fragment other than the first, which has no TCP header.
    LaterFragment,
    /// ICMP "fragmentation needed" or "packet too big".
    TooBig,
}

#[derive(Default)]
#[repr(C)]
pub struct Header {
    /// The ports are zero unless this is a [`Kind::Segment`].
    pub tuple: Tuple,
    /// Where the header after IP starts.
    pub l4: u32,
    /// Where the IP packet ends.
    pub end: u32,
    pub fragment_id: u32,
    pub seq: u32,
    pub ack: u32,
    /// The sequence numbers that the segment takes up, SYN and FIN included.
    pub span: u32,
    /// IPv4's time to live, protocol and checksum, as they are on the wire.
    pub third_word: u32,
    /// Where the IP header starts.
    pub link: u32,
    pub flags: u8,
    pub protocol: u8,
    pub kind: Kind,
    pub v4: bool,
    pub fragmented: bool,
    /// It arrived from another machine, for the floating VIP.
    pub from_lan: bool,
    _pad: [u8; 2],
}

impl Header {
    #[inline(always)]
    pub fn after(link: u32) -> Self {
        Self { link, ..Self::default() }
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// How many bytes of data the segment carries.
    #[inline(always)]
    pub fn payload(&self) -> u32 {
        self.span.wrapping_sub(u32::from(self.flags & FIN) + u32::from(self.flags >> 1 & 1))
    }

    #[inline(always)]
    pub fn opens(&self) -> bool {
        self.flags & (SYN | ACK | RST) == SYN
    }
}

/// The fast exit for nearly all of a node's traffic: no helper call and no hash lookup.
#[inline(always)]
pub fn is_foreign<const LINK: u32>(frame: impl Frame, control: &Control) -> bool {
    let ip = LINK as usize;
    let other_ports = |offset| {
        frame
            .peek::<u32>(offset)
            .is_some_and(|ports| !control.has_port(Be16(ports as u16)) && !control.has_port(Be16((ports >> 16) as u16)))
    };
    match if LINK == BARE { frame.protocol() } else { frame.peek::<u16>(ETHERTYPE as usize) } {
        Some(IPV4) => match frame.peek::<u8>(ip + 9) {
            Some(TCP) => {
                let first = frame.peek::<u16>(ip + 6).is_some_and(|word| u16::from_be(word) & 0x1fff == 0);
                first && frame.peek::<u8>(ip) == Some(0x45) && other_ports(ip + 20)
            }
            Some(ICMP) | None => false,
            Some(_) => true,
        },
        Some(IPV6) => match frame.peek::<u8>(ip + 6) {
            Some(TCP) => other_ports(ip + 40),
            protocol => protocol == Some(UDP),
        },
        ethertype => ethertype.is_some(),
    }
}

/// Fills in a header that has only its `link`.
#[inline(always)]
pub fn parse<const LINK: u32>(frame: impl Frame, header: &mut Header) -> bool {
    (LINK == ETHERNET && plain(frame, header).is_some()) || parse_any(frame, header)
}

/// Reads the usual segment, which has no IP options and is no fragment, without a helper call.
#[inline(always)]
fn plain(frame: impl Frame, header: &mut Header) -> Option<()> {
    const IP: usize = ETHERNET as usize;
    let tcp = match frame.peek::<u16>(ETHERTYPE as usize)? {
        IPV4 => {
            let (ip, tcp) = (frame.peek(IP)?, frame.peek(IP + 20)?);
            ipv4(ETHERNET, ip, header)?;
            header.v4 = true;
            (header.l4 == ETHERNET + 20 && !header.fragmented).then_some(tcp)?
        }
        IPV6 => {
            (header.tuple.src.ip, header.tuple.dst.ip) = (frame.peek(IP + 8)?, frame.peek(IP + 24)?);
            ipv6(ETHERNET, frame.peek(IP)?, header)?;
            frame.peek(IP + 40)?
        }
        _ => return None,
    };
    (header.protocol == TCP && header.end <= frame.len()).then(|| segment(tcp, header))?
}

#[inline(never)]
fn parse_any<F: Frame>(frame: F, header: &mut Header) -> bool {
    header.v4 = match if header.link == BARE { frame.protocol() } else { frame.load::<u16>(ETHERTYPE) } {
        Some(IPV4) => true,
        Some(IPV6) => false,
        _ => return false,
    };
    if !network(frame, header.link, header) {
        return false;
    }
    // BIG TCP leaves the length at zero.
    if header.end == 0 {
        header.end = frame.len();
    }
    if header.end > frame.len() {
        return false;
    }
    if header.protocol == TCP {
        return header.kind == Kind::LaterFragment
            || frame.load(header.l4).and_then(|tcp| segment(tcp, header)).is_some();
    }
    header.kind = Kind::TooBig;
    let Some([kind, code]) = frame.load::<[u8; 2]>(header.l4) else { return false };
    let too_big =
        if header.v4 { (header.protocol, kind, code) == (ICMP, 3, 4) } else { (header.protocol, kind) == (ICMPV6, 2) };
    too_big && !header.fragmented
}

/// Reads the start of the TCP packet that an ICMP error quotes.
#[inline(always)]
pub fn quoted<F: Frame>(frame: F, outer: &Header, inner: &mut Header) -> Option<()> {
    inner.v4 = outer.v4;
    let is_tcp = network(frame, outer.l4 + 8, inner) && inner.protocol == TCP && inner.kind == Kind::Segment;
    if !is_tcp || inner.l4 + 4 > outer.end {
        return None;
    }
    set_ports(inner, frame.load(inner.l4)?);
    Some(())
}

/// Reads the IP header at `at`, and says whether it is well formed.
#[inline(never)]
fn network(frame: impl Frame, at: u32, header: &mut Header) -> bool {
    let parsed =
        if header.v4 { frame.load(at).and_then(|ip| ipv4(at, ip, header)) } else { extended_ipv6(frame, at, header) };
    parsed.is_some()
}

#[inline(always)]
fn ipv4(at: u32, [first, second, third, src, dst]: [u32; 5], header: &mut Header) -> Option<()> {
    let (first, second) = (u32::from_be(first), u32::from_be(second));
    let header_len = (first >> 24 & 0xf) * 4;
    if first >> 28 != 4 || header_len < 20 {
        return None;
    }
    header.tuple = Tuple { src: IpPort::new(Ip::v4(src), Be16(0)), dst: IpPort::new(Ip::v4(dst), Be16(0)) };
    header.l4 = at + header_len;
    header.end = if first & 0xffff == 0 { 0 } else { at + (first & 0xffff) };
    header.protocol = (u32::from_be(third) >> 16) as u8;
    header.third_word = third;
    header.fragment_id = second >> 16;
    header.fragmented = second & 0x3fff != 0;
    if second & 0x1fff != 0 {
        header.kind = Kind::LaterFragment;
    }
    Some(())
}

/// The addresses are in `header` already.
#[inline(always)]
fn ipv6(at: u32, words: [u32; 2], header: &mut Header) -> Option<()> {
    let [first, second] = words.map(u32::from_be);
    // A v4-mapped address on the wire would alias an IPv4 flow.
    if first >> 28 != 6 || header.tuple.src.ip.is_v4() || header.tuple.dst.ip.is_v4() {
        return None;
    }
    header.end = if second >> 16 == 0 { 0 } else { at + 40 + (second >> 16) };
    header.protocol = (second >> 8) as u8;
    header.l4 = at + 40;
    Some(())
}

#[inline(always)]
fn extended_ipv6(frame: impl Frame, at: u32, header: &mut Header) -> Option<()> {
    (header.tuple.src.ip, header.tuple.dst.ip) = (frame.load(at + 8)?, frame.load(at + 24)?);
    ipv6(at, frame.load(at)?, header)?;
    for _ in 0..MAX_EXTENSION_HEADERS {
        if !matches!(header.protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS) {
            break;
        }
        let [word, id] = frame.load::<[u32; 2]>(header.l4)?.map(u32::from_be);
        // With segments left, the destination in the IP header is not the one that TCP's checksum covers.
        if header.protocol == ROUTING && word & 0xff != 0 {
            return None;
        }
        let fragment = header.protocol == FRAGMENT;
        header.protocol = (word >> 24) as u8;
        header.l4 += if fragment { 8 } else { ((word >> 16 & 0xff) + 1) * 8 };
        if fragment {
            header.fragmented = true;
            header.fragment_id = id;
            if word & 0xfff8 != 0 {
                header.kind = Kind::LaterFragment;
                // What follows is payload. The first fragment decides whether it is ours.
                header.protocol = TCP;
            }
        }
    }
    Some(())
}

#[inline(always)]
fn segment([ports, seq, ack, control, _checksum]: [u32; 5], header: &mut Header) -> Option<()> {
    let control = u32::from_be(control);
    let header_len = (control >> 28) * 4;
    if header_len < 20 || header.l4 + header_len > header.end {
        return None;
    }
    set_ports(header, ports);
    header.seq = u32::from_be(seq);
    header.ack = u32::from_be(ack);
    header.flags = (control >> 16) as u8;
    header.span =
        header.end - header.l4 - header_len + u32::from(header.flags & FIN) + u32::from(header.flags >> 1 & 1);
    Some(())
}

#[inline(always)]
fn set_ports(header: &mut Header, ports: u32) {
    header.tuple.src.port = Be16(ports as u16);
    header.tuple.dst.port = Be16((ports >> 16) as u16);
}
