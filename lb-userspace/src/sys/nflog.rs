//! The headers of the packets that netfilter's rules log to a group. Only one socket can have a group.

use std::{io, time::Duration};

use netlink_packet_core::NetlinkPayload;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    nflog::{ConfigCmd, ConfigMode, ConfigNla, PacketNla, ULogMessage},
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::SockRef;

use super::netlink::{Connection, parse};

/// This holds the longest headers of IP and TCP together.
const HEADERS_LEN: u32 = 120;
/// The kernel gathers packets for this long before it wakes the reader.
const GATHERING: Duration = Duration::from_millis(20);
/// Several thousand packets fit in this. The kernel takes the memory only while they wait.
const BUFFER_LEN: usize = 2 << 20;

pub struct Logged {
    pub prefix: String,
    /// This starts at the IP header.
    pub headers: Vec<u8>,
}

pub struct Log(Connection);

impl Log {
    pub fn bind(group: u16) -> io::Result<Self> {
        let connection = Connection::open(NETLINK_NETFILTER)?;
        setsockopt(&connection.socket, RcvBufForce, &BUFFER_LEN)?;
        let config = ULogMessage::Config(vec![
            ConfigNla::Cmd(ConfigCmd::Bind),
            ConfigNla::Mode(ConfigMode::new_packet(HEADERS_LEN)),
            ConfigNla::Timeout(GATHERING.into()),
        ]);
        connection.request(
            NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, group), config),
            0,
            drop,
        )?;
        Ok(Self(connection))
    }

    /// Returns no packets if none comes in time. After an error some have been lost.
    pub fn receive(&self, timeout: Duration) -> io::Result<Vec<Logged>> {
        // A timeout of zero would mean none.
        SockRef::from(&self.0.socket).set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        let mut buffer = Vec::with_capacity(16 << 10);
        if let Err(error) = super::tolerate(self.0.socket.recv(&mut buffer, 0).map(drop), &[libc::EAGAIN, libc::EINTR])
        {
            // After an overflow the kernel goes on losing packets, without saying so, until the queue has been empty.
            let _ = (0..BUFFER_LEN / 1024)
                .try_for_each(|_| self.0.socket.recv(&mut &mut [0u8; 1][..], libc::MSG_DONTWAIT).map(drop));
            return Err(error);
        }
        Ok(parse(&buffer).into_iter().filter_map(logged).collect())
    }
}

fn logged(payload: NetlinkPayload<NetfilterMessage>) -> Option<Logged> {
    let NetlinkPayload::InnerMessage(message) = payload else { return None };
    let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else { return None };
    let (mut prefix, mut headers) = (None, None);
    for attribute in attributes {
        match attribute {
            PacketNla::Prefix(text) => prefix = text.into_string().ok(),
            PacketNla::Payload(bytes) => headers = Some(bytes),
            _ => {}
        }
    }
    Some(Logged { prefix: prefix?, headers: headers? })
}
