//! A rule of nftables: what it matches, and then what it does. Each method's comment gives its form in `nft`.

use std::net::SocketAddr;

use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    Bitwise, Cmp, DataAttribute, Expressions, Immediate, Lookup, Meta, MetaKey, Operator, Payload, Register, Verdict,
    VerdictAttribute,
};

use super::{Family, octets};

/// Each match loads a value into this register, and then compares it.
const VALUE: Register = Register::Reg1;
const LOOPBACK_INDEX: u32 = 1;

#[derive(Clone)]
pub struct Rule {
    family: Family,
    pub(super) expressions: Vec<Expressions>,
}

fn number(kind: u16, value: i32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

fn register(kind: u16, register: Register) -> DefaultNla {
    DefaultNla::new(kind, u32::from(register).to_be_bytes().into())
}

fn text(kind: u16, value: &str) -> DefaultNla {
    DefaultNla::new(kind, [value.as_bytes(), &[0]].concat())
}

impl Rule {
    pub fn new(family: Family) -> Self {
        Self { family, expressions: Vec::new() }
    }

    fn and(mut self, expression: Expressions) -> Self {
        self.expressions.push(expression);
        self
    }

    /// For an expression that the netlink crate has no type for. `nf_tables.h` numbers its attributes.
    fn and_other(self, name: &str, attributes: impl Into<Vec<DefaultNla>>) -> Self {
        self.and(Expressions::Other { expression_type: name.into(), attributes: attributes.into() })
    }

    fn compare(self, operator: Operator, value: impl Into<Vec<u8>>) -> Self {
        let value = DataAttribute::Value(value.into());
        self.and(Expressions::Cmp(vec![Cmp::SourceRegister(VALUE), Cmp::Op(operator), Cmp::Data(value)]))
    }

    fn equals(self, value: impl Into<Vec<u8>>) -> Self {
        self.compare(Operator::Equal, value)
    }

    fn found_in(self, set: &str) -> Self {
        self.and(Expressions::Lookup(vec![Lookup::Set(set.into()), Lookup::SourceRegister(VALUE)]))
    }

    fn load(self, to: Register, data: DataAttribute) -> Self {
        self.and(Expressions::Immediate(vec![Immediate::DestinationRegister(to), Immediate::Data(data)]))
    }

    fn load_meta(self, key: MetaKey) -> Self {
        self.and(Expressions::Meta(vec![Meta::DestinationRegister(VALUE), Meta::Key(key)]))
    }

    fn load_payload(self, base: i32, offset: u32, len: u32) -> Self {
        let place = [Payload::Base(base as u32), Payload::Offset(offset), Payload::Len(len)];
        self.and(Expressions::Payload(place.into_iter().chain([Payload::DestinationRegister(VALUE)]).collect()))
    }

    /// The destination follows the source in both families' headers.
    fn load_address(self, is_source: bool) -> Self {
        let (source, len) = (if self.family == Family::Ipv4 { 12 } else { 8 }, self.family.address_len());
        self.load_payload(libc::NFT_PAYLOAD_NETWORK_HEADER, if is_source { source } else { source + len }, len)
    }

    fn load_conntrack(self, key: i32) -> Self {
        self.and_other("ct", [register(1, VALUE), number(2, key)])
    }

    fn load_original(self, key: i32) -> Self {
        self.and_other("ct", [register(1, VALUE), number(2, key), DefaultNla::new(3, vec![0])])
    }

    fn load_dialled_address(self) -> Self {
        let key = if self.family == Family::Ipv4 { libc::NFT_CT_DST_IP } else { libc::NFT_CT_DST_IP6 };
        self.load_original(key)
    }

    fn tcp(self) -> Self {
        self.load_meta(MetaKey::L4Proto).equals([libc::IPPROTO_TCP as u8])
    }

    fn end(self, is_source: bool, end: SocketAddr) -> Self {
        let rule = self.load_address(is_source).equals(octets(end.ip())).tcp();
        rule.load_payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, if is_source { 0 } else { 2 }, 2)
            .equals(end.port().to_be_bytes())
    }

    /// `ip saddr ADDRESS tcp sport PORT`
    pub fn source(self, source: SocketAddr) -> Self {
        self.end(true, source)
    }

    /// `ip daddr ADDRESS tcp dport PORT`
    pub fn destination(self, destination: SocketAddr) -> Self {
        self.end(false, destination)
    }

    /// `ct original ip daddr ADDRESS meta l4proto tcp ct original proto-dst PORT`
    pub fn dialled(self, address: SocketAddr) -> Self {
        let rule = self.load_dialled_address().equals(octets(address.ip())).tcp();
        rule.load_original(libc::NFT_CT_PROTO_DST).equals(address.port().to_be_bytes())
    }

    /// `ip saddr @SET`
    pub fn source_in(self, set: &str) -> Self {
        self.load_address(true).found_in(set)
    }

    /// `ct original ip daddr @SET`
    pub fn dialled_in(self, set: &str) -> Self {
        self.load_dialled_address().found_in(set)
    }

    /// `meta priority PRIORITY`
    pub fn priority(self, priority: u32) -> Self {
        self.load_meta(MetaKey::Priority).equals(priority.to_ne_bytes())
    }

    /// `meta priority != PRIORITY`
    pub fn other_priority_than(self, priority: u32) -> Self {
        self.load_meta(MetaKey::Priority).compare(Operator::NotEqual, priority.to_ne_bytes())
    }

    /// `iif != lo`
    pub fn not_looped_back(self) -> Self {
        self.load_meta(MetaKey::Iif).compare(Operator::NotEqual, LOOPBACK_INDEX.to_ne_bytes())
    }

    /// `ct direction reply`
    pub fn reply(self) -> Self {
        self.load_conntrack(libc::NFT_CT_DIRECTION).equals([1])
    }

    /// `ct status ! confirmed`, which holds for a connection's first segment until that has passed every hook.
    pub fn unconfirmed(self) -> Self {
        const IPS_CONFIRMED: u32 = 1 << 3;
        self.load_status(IPS_CONFIRMED).equals([0; 4])
    }

    fn load_status(self, bit: u32) -> Self {
        let mask = Expressions::Bitwise(vec![
            Bitwise::SourceRegister(VALUE),
            Bitwise::DestinationRegister(VALUE),
            Bitwise::Length(4),
            Bitwise::Mask(DataAttribute::Value(bit.to_ne_bytes().into())),
            Bitwise::Xor(DataAttribute::Value(vec![0; 4])),
        ]);
        self.load_conntrack(libc::NFT_CT_STATUS).and(mask)
    }

    /// `ct status dnat`
    pub fn translated(self) -> Self {
        const IPS_DST_NAT: u32 = 1 << 5;
        self.load_status(IPS_DST_NAT).compare(Operator::NotEqual, [0; 4])
    }

    /// `meta mark 0`
    pub fn unmarked(self) -> Self {
        self.load_meta(MetaKey::Mark).equals([0; 4])
    }

    /// `meta skuid != 4294967295`, which holds for whatever a socket of this node sends.
    pub fn sent_here(self) -> Self {
        self.load_meta(MetaKey::SocketUserId).compare(Operator::NotEqual, [0xff; 4])
    }

    /// `numgen random mod COUNT 0`
    pub fn one_in(self, count: usize) -> Self {
        self.and_other("numgen", [register(1, VALUE), number(2, count as i32), number(3, libc::NFT_NG_RANDOM)])
            .equals([0; 4])
    }

    /// `log prefix PREFIX group GROUP`
    pub fn log(self, group: u16, prefix: &str) -> Self {
        self.and_other("log", [DefaultNla::new(1, group.to_be_bytes().into()), text(2, prefix)])
    }

    /// `update @SET { ip saddr }`
    pub fn renew_source_in(self, set: &str) -> Self {
        self.load_address(true)
            .and_other("dynset", [text(1, set), number(3, libc::NFT_DYNSET_OP_UPDATE), register(4, VALUE)])
    }

    /// `notrack`
    pub fn notrack(self) -> Self {
        self.and_other("notrack", [])
    }

    /// `dnat to ADDRESS:PORT`
    pub fn dnat(self, to: SocketAddr) -> Self {
        let family = if to.is_ipv4() { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
        (self.tcp().load(VALUE, DataAttribute::Value(octets(to.ip()))))
            .load(Register::Reg2, DataAttribute::Value(to.port().to_be_bytes().into()))
            .and_other(
                "nat",
                [number(1, libc::NFT_NAT_DNAT), number(2, family), register(3, VALUE), register(5, Register::Reg2)],
            )
    }

    /// `masquerade fully-random`
    pub fn masquerade(self) -> Self {
        const NF_NAT_RANGE_PROTO_RANDOM_FULLY: i32 = 1 << 4;
        self.and_other("masq", [number(1, NF_NAT_RANGE_PROTO_RANDOM_FULLY)])
    }

    /// `goto CHAIN`
    pub fn goto(self, chain: &str) -> Self {
        let verdict = vec![VerdictAttribute::Code(Verdict::Goto), VerdictAttribute::Chain(chain.into())];
        self.load(Register::Verdict, DataAttribute::Verdict(verdict))
    }

    /// `accept`
    pub fn accept(self) -> Self {
        self.decide(libc::NF_ACCEPT)
    }

    /// `drop`
    pub fn discard(self) -> Self {
        self.decide(libc::NF_DROP)
    }

    fn decide(self, code: i32) -> Self {
        self.load(Register::Verdict, DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Other(code as u32))]))
    }
}
