//! Exact bytes through the real tc and XDP programs. Each expected frame is built afresh, with full checksums.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lb_lab::{
    Lab, PACKET_VIP, PACKET_VIP6,
    packet::{ACK, Extras, FIN, PacketProgram, Programs, RST, SYN, Segment, frame},
};

use crate::common::*;

crate::scenarios![
    a_connection_is_translated_both_ways_and_freed_when_it_ends,
    a_segment_with_no_flow_is_answered_by_a_reset,
    a_direct_connection_and_a_translated_one_never_share_a_tuple,
    only_a_believable_reset_ends_a_flow,
    fragments_and_icmp_errors_follow_their_flow,
    foreign_malformed_and_truncated_frames_go_on_untouched,
    mutated_frames_never_disturb_an_established_flow,
];

const PLAIN: Extras = Extras { options: false, fragment: None };

/// One family and one way in. The backend's port differs from the VIP's, so that ports are rewritten too.
struct Case {
    programs: Programs,
    client: SocketAddr,
    vip: SocketAddr,
    backend: SocketAddr,
    arrival: PacketProgram,
}

fn each_case(lab: &Lab, check: impl Fn(&mut Case) -> Result<()> + Sync) -> Result<()> {
    let v4 = ("192.0.2.21:40000".parse()?, PACKET_VIP, "192.0.2.11:8443".parse()?);
    let v6 = ("[2001:db8::21]:40000".parse()?, PACKET_VIP6, "[2001:db8::11]:8443".parse()?);
    lab.switch.enter(|| {
        for (arrival, (client, vip, backend)) in [
            (PacketProgram::Ingress, v4),
            (PacketProgram::Ingress, v6),
            (PacketProgram::Xdp, v4),
            (PacketProgram::Xdp, v6),
        ] {
            let programs = Programs::load(&[v4.1, v6.1], &[v4.2, v6.2])?;
            check(&mut Case { programs, client, vip, backend, arrival })
                .with_context(|| format!("{vip} with {arrival:?}"))?;
        }
        Ok(())
    })
}

impl Case {
    fn up(&self, flags: u8, seq: u32, ack: u32) -> Segment {
        Segment::new(self.client, self.vip, flags, seq, ack)
    }

    fn down(&self, flags: u8, seq: u32, ack: u32) -> Segment {
        Segment::new(self.backend, self.client, flags, seq, ack)
    }

    #[track_caller]
    fn sends(&self, segment: &Segment, extras: Extras) -> Result<()> {
        let expected = segment.between(self.client, self.backend).frame(extras);
        same(self.programs.run(PacketProgram::Egress, &segment.frame(extras))?, (PacketProgram::REDIRECT, expected))
    }

    #[track_caller]
    fn receives(&self, segment: &Segment, extras: Extras) -> Result<()> {
        let expected = segment.between(self.vip, self.client).frame(extras);
        same(self.programs.run(self.arrival, &segment.frame(extras))?, (self.arrival.pass(), expected))
    }

    #[track_caller]
    fn ignores(&self, hook: PacketProgram, frame: &[u8]) -> Result<()> {
        same(self.programs.run(hook, frame)?, (hook.pass(), frame.to_vec()))
    }

    /// Afterwards the client sends from 101, and the backend from 501.
    fn establish(&self, extras: Extras) -> Result<()> {
        self.sends(&self.up(SYN, 100, 0), extras)?;
        self.receives(&self.down(SYN | ACK, 500, 101), extras)?;
        self.sends(&self.up(ACK, 101, 501), extras)
    }
}

fn a_connection_is_translated_both_ways_and_freed_when_it_ends(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let extras = Extras { options: round % 2 == 1, ..PLAIN };
            case.client.set_port(rng.u16(10_000..));
            let payload: Vec<_> = (0..rng.usize(1..1400)).map(|_| rng.u8(..)).collect();
            let len = payload.len() as u32;
            case.establish(extras)?;
            case.sends(&Segment { payload: payload.clone(), ..case.up(ACK | FIN, 101, 501) }, extras)?;
            // The client has only closed its half.
            case.receives(&Segment { payload, ..case.down(ACK, 501, 102 + len) }, extras)?;
            case.receives(&case.down(ACK | FIN, 501 + len, 102 + len), extras)?;
            same(case.programs.flows()?, [1, 1])?;
            case.sends(&case.up(ACK, 102 + len, 502 + len), extras)?;
            same(case.programs.flows()?, [0, 0])?;
        }
        Ok(())
    })
}

fn a_segment_with_no_flow_is_answered_by_a_reset(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        let stray = Segment { payload: b"left over".into(), ..case.up(ACK, 7, 9000) };
        let reset = Segment::new(case.vip, case.client, RST, 9000, 0);
        same(
            case.programs.run(PacketProgram::Egress, &stray.frame(PLAIN))?,
            (PacketProgram::REDIRECT, reset.frame(PLAIN)),
        )?;
        const DROP: u32 = 2;
        same(case.programs.run(PacketProgram::Egress, &case.up(RST, 7, 0).frame(PLAIN))?.0, DROP)?;
        same(case.programs.flows()?, [0, 0])?;

        case.programs = Programs::load(&[case.vip], &[])?;
        let refusal = Segment::new(case.vip, case.client, RST | ACK, 0, 101);
        same(
            case.programs.run(PacketProgram::Egress, &case.up(SYN, 100, 0).frame(PLAIN))?,
            (PacketProgram::REDIRECT, refusal.frame(PLAIN)),
        )
    })
}

fn a_direct_connection_and_a_translated_one_never_share_a_tuple(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        for direct_first in [false, true] {
            case.client.set_port(40_000 + u16::from(direct_first));
            let (first, second) = if direct_first { (case.backend, case.vip) } else { (case.vip, case.backend) };
            let mut sources = Vec::new();
            for to in [first, second] {
                let syn = Segment::new(case.client, to, SYN, 100, 0);
                let (_, wire) = case.programs.run(PacketProgram::Egress, &syn.frame(PLAIN))?;
                let source =
                    SocketAddr::new(case.client.ip(), u16::from_be_bytes(wire[wire.len() - 20..][..2].try_into()?));
                same(wire, syn.between(source, case.backend).frame(PLAIN))?;
                sources.push(source);
            }
            ensure!(sources[0] == case.client && sources[1] != case.client, "on the wire they are {sources:?}");
            for (source, from) in sources.into_iter().zip([first, second]) {
                let reply = Segment::new(case.backend, source, SYN | ACK, 500, 101);
                same(
                    case.programs.run(case.arrival, &reply.frame(PLAIN))?.1,
                    reply.between(from, case.client).frame(PLAIN),
                )?;
            }
        }
        Ok(())
    })
}

fn only_a_believable_reset_ends_a_flow(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        case.establish(PLAIN)?;
        case.receives(&case.down(RST, 90_000, 0), PLAIN)?;
        case.sends(&case.up(RST, 90_000, 0), PLAIN)?;
        same(case.programs.flows()?, [1, 1])?;
        case.receives(&case.down(RST, 501, 0), PLAIN)?;
        same(case.programs.flows()?, [0, 0])?;
        case.establish(PLAIN)?;
        case.sends(&case.up(RST, 101, 0), PLAIN)?;
        same(case.programs.flows()?, [0, 0])
    })
}

fn fragments_and_icmp_errors_follow_their_flow(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        case.establish(PLAIN)?;
        let up = Segment { payload: vec![7; 100], ..case.up(ACK, 101, 501) };
        let down = Segment { payload: vec![9; 100], ..case.down(ACK, 501, 101) };
        let (sent, received) = (up.between(case.client, case.backend), down.between(case.vip, case.client));
        let fragments = |segment: &Segment| {
            let (from, to, tcp) = (segment.from.ip(), segment.to.ip(), segment.tcp());
            [(0, &tcp[..64]), (64, &tcp[64..])]
                .map(|(at, part)| frame(from, to, 6, Extras { fragment: Some((at, at == 0)), ..PLAIN }, part))
        };
        for (hook, verdict, before, after) in [
            (PacketProgram::Egress, PacketProgram::REDIRECT, &up, &sent),
            (case.arrival, case.arrival.pass(), &down, &received),
        ] {
            for (fragment, expected) in fragments(before).into_iter().zip(fragments(after)) {
                same(case.programs.run(hook, &fragment)?, (verdict, expected))?;
            }
        }
        let router = if case.vip.is_ipv4() { "192.0.2.1" } else { "2001:db8::1" }.parse()?;
        same(case.programs.run(case.arrival, &sent.too_big(router))?, (case.arrival.pass(), up.too_big(router)))?;
        same(
            case.programs.run(PacketProgram::Egress, &received.too_big(router))?,
            (PacketProgram::REDIRECT, down.too_big(case.client.ip())),
        )?;
        case.ignores(case.arrival, &sent.between(SocketAddr::new(case.client.ip(), 9), case.backend).too_big(router))
    })
}

fn foreign_malformed_and_truncated_frames_go_on_untouched(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        case.establish(PLAIN)?;
        let ip_len = if case.vip.is_ipv4() { 20 } else { 40 };
        for (hook, ours) in [(PacketProgram::Egress, case.up(ACK, 101, 501)), (case.arrival, case.down(ACK, 501, 101))]
        {
            let whole = Segment { payload: vec![1; 30], ..ours.clone() }.frame(Extras { options: true, ..PLAIN });
            // The kernel itself refuses to run tc on less than an IP header.
            (if hook == PacketProgram::Xdp { 14 } else { 14 + ip_len }..whole.len())
                .try_for_each(|len| case.ignores(hook, &whole[..len]))?;
            let tcp_offset = 14 + ip_len + 12;
            let edits = [(12, 0x81), (14, 0x55), (14, 0x44), (tcp_offset, 0x40), (tcp_offset, 0xf0)];
            for (at, byte) in edits {
                let mut broken = ours.frame(PLAIN);
                broken[at] = byte;
                case.ignores(hook, &broken).with_context(|| format!("byte {at} set to {byte:#x}"))?;
            }
            case.ignores(hook, &frame(ours.from.ip(), ours.to.ip(), 17, PLAIN, &ours.tcp()))?;
            case.ignores(hook, &ours.between(ours.from, SocketAddr::new(ours.to.ip(), 22)).frame(PLAIN))?;
            case.ignores(
                hook,
                &ours.between(SocketAddr::new(ours.to.ip(), 6443), SocketAddr::new(ours.from.ip(), 6443)).frame(PLAIN),
            )?;
        }
        same(case.programs.flows()?, [1, 1])
    })
}

fn mutated_frames_never_disturb_an_established_flow(lab: &Lab) -> Result<()> {
    each_case(lab, |case| {
        let (bystander, mut rng, mut changed) = (case.client, fastrand::Rng::with_seed(2), 0);
        case.establish(PLAIN)?;
        case.client.set_port(0x1111);
        for _ in 0..10_000 {
            let (flags, extras) = (
                rng.u8(..32),
                Extras { options: rng.bool(), fragment: (rng.u8(..4) == 0).then(|| (rng.u16(..2) * 8, true)) },
            );
            let (hook, segment) = if rng.bool() {
                (PacketProgram::Egress, case.up(flags, 100, 501))
            } else {
                (case.arrival, case.down(flags, 500, 101))
            };
            let mut frame = if rng.u8(..8) == 0 {
                segment.between(segment.to, segment.from).too_big(segment.from.ip())
            } else {
                segment.frame(extras)
            };
            for _ in 0..rng.usize(..3) {
                let at = rng.usize(14..frame.len());
                frame[at] = rng.u8(..);
            }
            let (verdict, out) = case.programs.run(hook, &frame)?;
            ensure!(
                hook == PacketProgram::Egress || (verdict == hook.pass() && out.len() == frame.len()),
                "an arriving frame was lost: {frame:02x?}"
            );
            changed += usize::from(out != frame);
        }
        let [flows, replies] = case.programs.flows()?;
        ensure!(changed > 1000 && flows == replies, "{changed} frames changed; {flows} flows have {replies} replies");
        case.client = bystander;
        case.sends(&case.up(ACK, 101, 501), PLAIN)?;
        case.receives(&case.down(ACK, 501, 101), PLAIN)
    })
}
