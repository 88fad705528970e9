//! What becomes of a packet dataplane's flow that TCP never ended. A quiet one is never timed out: its client is asked.

use std::time::Duration;

use lb_common::{PacketFlow, Tuple};

/// A handshake that is unfinished for this long is freed. A later SYN simply opens a new flow.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(300);
/// A client that has been quiet for this long, and has ignored the last few keepalives, is gone.
const GIVE_UP_AFTER: Duration = Duration::from_secs(900);
/// An agent that starts beside a flow which has long been quiet still sends it this many keepalives.
const MIN_KEEPALIVES: u32 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Treatment {
    Keep,
    SendKeepalive,
    Remove,
}

pub fn treatment(key: &Tuple, flow: &PacketFlow, quiet: Duration, ignored_keepalives: u32) -> Treatment {
    if !flow.is_established() {
        return if quiet < HANDSHAKE_TIMEOUT { Treatment::Keep } else { Treatment::Remove };
    }
    // A direct flow on its own port is tracked again with its next segment, so nothing is lost with it.
    let is_expendable = flow.wire == *key;
    if quiet < KEEPALIVE_AFTER {
        Treatment::Keep
    } else if is_expendable || (quiet >= GIVE_UP_AFTER && ignored_keepalives >= MIN_KEEPALIVES) {
        Treatment::Remove
    } else {
        Treatment::SendKeepalive
    }
}

#[test]
fn an_established_flow_is_removed_only_after_long_silence_and_ignored_keepalives() {
    const ACK: u8 = 0x10;
    let endpoint = |text: &str| text.parse::<std::net::SocketAddr>().unwrap().into();
    let key = Tuple { src: endpoint("192.0.2.21:40000"), dst: endpoint("198.51.100.1:6443") };
    let wire = Tuple { dst: endpoint("192.0.2.11:6443"), ..key };
    let flow = PacketFlow { wire, answered: 1, client_flags: ACK, ..PacketFlow::default() };
    for (quiet, ignored, expected) in [
        (299, 0, Treatment::Keep),
        (300, 0, Treatment::SendKeepalive),
        (899, 1000, Treatment::SendKeepalive),
        (1_000_000, 2, Treatment::SendKeepalive),
        (900, 3, Treatment::Remove),
    ] {
        assert_eq!(treatment(&key, &flow, Duration::from_secs(quiet), ignored), expected, "{quiet} s, {ignored}");
    }
}
