//! Netlink requests and their replies. A request can wait for the kernel's RTNL lock, so none is made on the agent's loop.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

/// A socket for any number of requests. Closing a netfilter socket waits for whoever is changing the ruleset, so a caller
/// with many requests keeps one open.
pub struct Connection {
    pub socket: Socket,
}

impl Connection {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let socket = Socket::new(protocol)?;
        // An error then does not repeat its request, which may be long.
        socket.set_cap_ack(true)?;
        if protocol == NETLINK_ROUTE {
            // Lets the kernel filter dumps. A kernel without it sends more, which callers filter anyway.
            let _ = socket.set_netlink_get_strict_chk(true);
        }
        Ok(Self { socket })
    }

    /// Calls `each` for every reply.
    pub fn request<T>(&self, message: T, flags: u16, mut each: impl FnMut(T)) -> io::Result<()>
    where
        T: NetlinkSerializable + NetlinkDeserializable,
    {
        self.socket
            .send(&serialize(message, flags | if flags & NLM_F_DUMP == NLM_F_DUMP { 0 } else { NLM_F_ACK }), 0)?;
        let mut buffer = Vec::with_capacity(32 << 10);
        loop {
            buffer.clear();
            self.socket.recv(&mut buffer, 0)?;
            for payload in parse::<T>(&buffer) {
                match payload {
                    NetlinkPayload::InnerMessage(reply) => each(reply),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Done(_) | NetlinkPayload::Error(_) => return Ok(()),
                    _ => {}
                }
            }
        }
    }

    /// Sends messages in one datagram, and returns the first error. The kernel has dealt with them when the send returns.
    pub fn send_all<T>(&self, messages: impl Iterator<Item = (T, u16)>) -> io::Result<()>
    where
        T: NetlinkSerializable + NetlinkDeserializable,
    {
        self.socket.send(&Vec::from_iter(messages.flat_map(|(message, flags)| serialize(message, flags))), 0)?;
        let (mut buffer, mut result) = (Vec::with_capacity(1024), Ok(()));
        while self.socket.recv(&mut buffer, libc::MSG_DONTWAIT).is_ok() {
            if let Some(NetlinkPayload::Error(error)) = parse::<T>(&buffer).first() {
                result = result.and(Err(error.to_io()));
            }
            buffer.clear();
        }
        result
    }
}

fn serialize<T: NetlinkSerializable>(message: T, flags: u16) -> Vec<u8> {
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    message.finalize();
    let mut buffer = vec![0; message.buffer_len()];
    message.serialize(&mut buffer);
    buffer
}

/// Makes one request on a socket of its own.
pub fn request<T>(protocol: isize, message: T, flags: u16, each: impl FnMut(T)) -> io::Result<()>
where
    T: NetlinkSerializable + NetlinkDeserializable,
{
    Connection::open(protocol)?.request(message, flags, each)
}

/// The messages in one datagram. Those that the netlink crates cannot parse are about things that are not ours.
pub fn parse<T: NetlinkDeserializable>(mut datagram: &[u8]) -> Vec<NetlinkPayload<T>> {
    let mut payloads = Vec::new();
    while let Some(len) = datagram.first_chunk().map(|len| u32::from_ne_bytes(*len) as usize)
        && let Some(bytes) = datagram.get(..len).filter(|_| len > 0)
    {
        if let Ok(message) = NetlinkMessage::<T>::deserialize(bytes) {
            payloads.push(message.payload);
        }
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    payloads
}

pub fn query(message: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<RouteNetlinkMessage>> {
    let mut replies = Vec::new();
    request(NETLINK_ROUTE, message, flags, |reply| replies.push(reply))?;
    Ok(replies)
}

pub fn execute(message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
    request(NETLINK_ROUTE, message, flags, drop)
}
