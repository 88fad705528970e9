//! Addresses in network byte order. Both families share one form, so each map and each function exists once.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

/// A 16-bit number in network byte order.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Be16(pub u16);

impl Be16 {
    pub const fn new(host: u16) -> Self {
        Self(host.to_be())
    }

    pub const fn get(self) -> u16 {
        u16::from_be(self.0)
    }
}

/// An IPv6 address, or an IPv4 one in its v4-mapped form, as four words in network byte order.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Ip(pub [u32; 4]);

impl Ip {
    const MAPPED: u32 = 0xffff_u32.to_be();

    #[inline(always)]
    pub const fn v4(word: u32) -> Self {
        Self([0, 0, Self::MAPPED, word])
    }

    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ Self::MAPPED) == 0
    }
}

// A derived comparison becomes a byte loop, which multiplies the verifier's work.
impl PartialEq for Ip {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }
}

impl From<IpAddr> for Ip {
    fn from(ip: IpAddr) -> Self {
        let v6 = match ip {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        Self([96, 64, 32, 0].map(|shift| ((v6.to_bits() >> shift) as u32).to_be()))
    }
}

impl From<Ip> for IpAddr {
    fn from(ip: Ip) -> Self {
        let bits = ip.0.iter().fold(0, |bits, &word| bits << 32 | u128::from(u32::from_be(word)));
        Ipv6Addr::from_bits(bits).to_canonical()
    }
}

/// An address and a TCP port.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpPort {
    pub ip: Ip,
    pub port: Be16,
    _pad: u16,
}

impl IpPort {
    #[inline(always)]
    pub const fn new(ip: Ip, port: Be16) -> Self {
        Self { ip, port, _pad: 0 }
    }

    /// The address as three numbers, which is how the kernel programs pass one to an exported function.
    #[inline(always)]
    pub fn to_registers(&self) -> (u64, u64, u32) {
        let [a, b, c, d] = self.ip.0.map(u64::from);
        (a | b << 32, c | d << 32, self.port.0.into())
    }

    #[inline(always)]
    pub fn from_registers(first: u64, second: u64, port: u32) -> Self {
        Self::new(Ip([first as u32, (first >> 32) as u32, second as u32, (second >> 32) as u32]), Be16(port as u16))
    }
}

impl From<SocketAddr> for IpPort {
    fn from(address: SocketAddr) -> Self {
        Self::new(address.ip().into(), Be16::new(address.port()))
    }
}

impl From<IpPort> for SocketAddr {
    fn from(endpoint: IpPort) -> Self {
        Self::new(endpoint.ip.into(), endpoint.port.get())
    }
}

/// One direction of a TCP connection.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuple {
    pub src: IpPort,
    pub dst: IpPort,
}

impl Tuple {
    #[inline(always)]
    pub const fn reversed(&self) -> Self {
        Self { src: self.dst, dst: self.src }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_stored_in_network_order_and_come_back() {
        let v4: SocketAddr = "192.0.2.11:6443".parse().unwrap();
        let stored = IpPort::from(v4);
        assert_eq!(stored.ip.0[3].to_ne_bytes(), [192, 0, 2, 11]);
        assert_eq!(stored.port.0.to_ne_bytes(), [0x19, 0x2b]);
        assert!(stored.ip.is_v4());
        assert_eq!(SocketAddr::from(stored), v4);

        let v6: SocketAddr = "[2001:db8::11]:443".parse().unwrap();
        let stored = IpPort::from(v6);
        assert_eq!(stored.ip.0[0].to_ne_bytes(), [0x20, 0x01, 0x0d, 0xb8]);
        assert!(!stored.ip.is_v4());
        assert_eq!(SocketAddr::from(stored), v6);

        let (first, second, port) = stored.to_registers();
        assert_eq!(IpPort::from_registers(first, second, port), stored);
    }
}
