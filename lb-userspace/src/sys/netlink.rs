//! Netlink requests and their replies. A request can wait for the kernel's RTNL lock, so none is made on the agent's loop.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

/// Calls `each` for every reply.
pub fn request<T>(protocol: isize, message: T, flags: u16, mut each: impl FnMut(T)) -> io::Result<()>
where
    T: NetlinkSerializable + NetlinkDeserializable,
{
    let socket = Socket::new(protocol)?;
    if protocol == NETLINK_ROUTE {
        // Lets the kernel filter dumps. A kernel without it sends more, which callers filter anyway.
        let _ = socket.set_netlink_get_strict_chk(true);
    }
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags | if flags & NLM_F_DUMP == NLM_F_DUMP { 0 } else { NLM_F_ACK };
    let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
    message.finalize();
    let mut buffer = vec![0; message.buffer_len()];
    message.serialize(&mut buffer);
    socket.send(&buffer, 0)?;

    let mut buffer = Vec::with_capacity(32 << 10);
    loop {
        buffer.clear();
        socket.recv(&mut buffer, 0)?;
        for payload in parse::<T>(&buffer) {
            match payload {
                NetlinkPayload::InnerMessage(reply) => each(reply),
                NetlinkPayload::Done(done) if done.code < 0 => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(_) | NetlinkPayload::Error(_) => return Ok(()),
                _ => {}
            }
        }
    }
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
