//! Frames built from scratch, and the committed packet programs to run them through. Nothing here is attached.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use aya::{
    maps::{Array, HashMap},
    programs::{Program, TestRun, TestRunOptions},
    util::KernelVersion,
};
use lb_common::{BackendInfo, Control, FlowEntry, Home, IpPort, Plan, PlannedBackend, PlannedVip, Stats, Tuple};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// The destination of every frame, and the address of the VIP's interface.
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 21];

fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(pair.get(1).copied().unwrap_or(0));
    let mut sum: u32 = parts.concat().chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!sum as u16).to_be_bytes()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn pseudo_header(from: IpAddr, to: IpAddr, protocol: u8, len: usize) -> Vec<u8> {
    [&octets(from)[..], &octets(to), &[0, protocol], &(len as u16).to_be_bytes()].concat()
}

/// What an IP header carries beside addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    /// IPv4 options, or two IPv6 extension headers.
    pub options: bool,
    /// A fragment's offset in bytes, and whether more follow.
    pub fragment: Option<(u16, bool)>,
}

pub fn frame(from: IpAddr, to: IpAddr, protocol: u8, extras: Extras, payload: &[u8]) -> Vec<u8> {
    let addresses = [octets(from), octets(to)].concat();
    let (ethertype, header) = if from.is_ipv4() {
        let options: &[u8] = if extras.options { &[1, 1, 1, 1, 1, 1, 1, 0] } else { &[] };
        let len = (20 + options.len() + payload.len()) as u16;
        let fragment = extras.fragment.map_or(0x4000, |(offset, more)| (offset / 8) | (u16::from(more) << 13));
        let start = [0x45 + options.len() as u8 / 4, 0];
        let mut header = [
            &start[..],
            &len.to_be_bytes(),
            &[0x12, 0x34],
            &fragment.to_be_bytes(),
            &[64, protocol, 0, 0],
            &addresses,
            options,
        ]
        .concat();
        let sum = checksum(&[&header]);
        header[10..12].copy_from_slice(&sum);
        ([0x08, 0x00], header)
    } else {
        let (mut next, mut extensions) = (protocol, Vec::new());
        let mut prepend = |kind, rest: [u8; 7]| {
            drop(extensions.splice(..0, [std::mem::replace(&mut next, kind)].into_iter().chain(rest)))
        };
        if let Some((offset, more)) = extras.fragment {
            let [high, low] = (offset | u16::from(more)).to_be_bytes();
            prepend(44, [0, high, low, 1, 2, 3, 4]);
        }
        if extras.options {
            [60, 0].into_iter().for_each(|kind| prepend(kind, [0, 1, 4, 0, 0, 0, 0]));
        }
        let len = (extensions.len() + payload.len()) as u16;
        ([0x86, 0xdd], [&[0x60, 0, 0, 0][..], &len.to_be_bytes(), &[next, 64], &addresses, &extensions].concat())
    };
    [&MAC[..], &[2, 0, 0, 0, 0, 1], &ethertype, &header, payload].concat()
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub window: u16,
    pub payload: Vec<u8>,
}

impl Segment {
    pub fn new(from: SocketAddr, to: SocketAddr, flags: u8, seq: u32, ack: u32) -> Self {
        Self { from, to, flags, seq, ack, window: if flags & RST == 0 { 500 } else { 0 }, payload: Vec::new() }
    }

    pub fn between(&self, from: SocketAddr, to: SocketAddr) -> Self {
        Self { from, to, ..self.clone() }
    }

    pub fn tcp(&self) -> Vec<u8> {
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let (seq, ack, window) = (self.seq.to_be_bytes(), self.ack.to_be_bytes(), self.window.to_be_bytes());
        let mut tcp = [&ports[..], &seq, &ack, &[0x50, self.flags], &window, &[0; 4], &self.payload].concat();
        let sum = checksum(&[&pseudo_header(self.from.ip(), self.to.ip(), 6, tcp.len()), &tcp]);
        tcp[16..18].copy_from_slice(&sum);
        tcp
    }

    pub fn frame(&self, extras: Extras) -> Vec<u8> {
        frame(self.from.ip(), self.to.ip(), 6, extras, &self.tcp())
    }

    /// The ICMP error by which `router` tells the sender that this segment is too big.
    pub fn too_big(&self, router: IpAddr) -> Vec<u8> {
        let (v4, to) = (router.is_ipv4(), self.from.ip());
        let quoted = &self.frame(Extras::default())[14..][..if v4 { 28 } else { 48 }];
        let mut icmp = [if v4 { &[3, 4, 0, 0, 0, 0, 5, 0] } else { &[2, 0, 0, 0, 0, 0, 5, 0] }, quoted].concat();
        let sum = checksum(&[&if v4 { Vec::new() } else { pseudo_header(router, to, 58, icmp.len()) }, &icmp]);
        icmp[2..4].copy_from_slice(&sum);
        frame(router, to, if v4 { 1 } else { 58 }, Extras::default(), &icmp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketProgram {
    Egress,
    Ingress,
    Xdp,
}

impl PacketProgram {
    pub const ALL: [Self; 3] = [Self::Egress, Self::Ingress, Self::Xdp];
    pub const REDIRECT: u32 = 7;

    /// The verdict that hands a packet on.
    pub fn pass(self) -> u32 {
        if self == Self::Xdp { 2 } else { u32::MAX }
    }

    fn program(self) -> &'static str {
        match self {
            Self::Egress => "lb_egress",
            Self::Ingress => "lb_ingress",
            Self::Xdp if kernel_is_at_least(5, 18) => "lb_xdp",
            Self::Xdp => "lb_xdp_linear",
        }
    }
}

fn kernel_is_at_least(major: u8, minor: u8) -> bool {
    KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(major, minor, 0))
}

/// Before Linux 5.11 maps count as locked memory. A test that loads programs itself calls this first.
pub fn allow_locked_memory() -> Result<()> {
    let (_, limit) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    Ok(setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit)?)
}

pub struct Programs(aya::Ebpf);

impl Programs {
    pub fn load(vips: &[SocketAddr], backends: &[SocketAddr]) -> Result<Self> {
        allow_locked_memory()?;
        let has_coarse_clock = u8::from(kernel_is_at_least(5, 11));
        let mut ebpf = aya::EbpfLoader::new()
            .override_global("HAS_COARSE_CLOCK", &has_coarse_clock, true)
            .load(aya::include_bytes_aligned!("../../lb-userspace/ebpf/packet.o"))?;
        for (name, program) in ebpf.programs_mut() {
            match program {
                _ if PacketProgram::ALL.iter().all(|hook| hook.program() != name) => {}
                Program::SchedClassifier(program) => program.load()?,
                Program::Xdp(program) => program.load()?,
                _ => bail!("the object has a program of an unexpected type"),
            }
        }
        let (mut control, mut plan) = (Control::EMPTY, Plan::default());
        // A test run takes place on the loopback interface.
        control.homes = [Home { ifindex: 1, mac: MAC, ..Home::NONE }; 2];
        vips.iter().chain(backends).for_each(|&address| control.add_port(IpPort::from(address).port));
        (plan.vip_count, plan.backend_count) = (vips.len() as u32, backends.len() as u32);
        plan.vips.iter_mut().zip(vips).for_each(|(slot, &vip)| *slot = PlannedVip { address: vip.into(), spare: 0 });
        let mut programs = Self(ebpf);
        for (slot, &backend) in plan.backends.iter_mut().zip(backends) {
            *slot = PlannedBackend { address: backend.into(), weight: 100, ..PlannedBackend::default() };
            HashMap::try_from(programs.map("lb_notes")?)?.insert(
                slot.address,
                BackendInfo { ifindex: 1, ..BackendInfo::default() },
                0,
            )?;
            HashMap::try_from(programs.map("lb_stats")?)?.insert(slot.address, Stats::default(), 0)?;
        }
        Array::try_from(programs.map("lb_plans")?)?.set(0, plan, 0)?;
        Array::try_from(programs.map("lb_control")?)?.set(0, control, 0)?;
        Ok(programs)
    }

    fn map(&mut self, name: &str) -> Result<&mut aya::maps::Map> {
        self.0.map_mut(name).with_context(|| format!("there is no map {name}"))
    }

    /// The entries of the flow table and of its index of replies.
    pub fn flows(&mut self) -> Result<[usize; 2]> {
        let flows = HashMap::<_, Tuple, FlowEntry>::try_from(self.map("lb_flows")?)?.keys().count();
        Ok([flows, HashMap::<_, Tuple, Tuple>::try_from(self.map("lb_replies")?)?.keys().count()])
    }

    fn repeat(&self, hook: PacketProgram, frame: &[u8], repeat: u32) -> Result<(u32, Vec<u8>, Duration)> {
        let mut out = vec![0; frame.len() + 256];
        let options =
            TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), repeat, ..TestRunOptions::new() };
        let result = match self.0.program(hook.program()) {
            Some(Program::SchedClassifier(program)) => program.test_run(options)?,
            Some(Program::Xdp(program)) => program.test_run(options)?,
            _ => bail!("there is no program for {hook:?}"),
        };
        out.truncate(result.data_size_out as usize);
        Ok((result.return_value, out, result.duration))
    }

    /// The verdict, and the frame afterwards.
    pub fn run(&self, hook: PacketProgram, frame: &[u8]) -> Result<(u32, Vec<u8>)> {
        self.repeat(hook, frame, 1).map(|(verdict, out, _)| (verdict, out))
    }

    /// The mean time of a run.
    pub fn time(&self, hook: PacketProgram, frame: &[u8], repeats: u32) -> Result<Duration> {
        self.repeat(hook, frame, repeats).map(|(.., time)| time)
    }
}

impl PacketProgram {
    /// What [`Programs::time`] gives for a program that only returns, which is the cost of the measurement itself.
    #[expect(unsafe_code, reason = "aya loads programs only from an object")]
    pub fn time_of_nothing(self, frame: &[u8], repeats: u32) -> Result<Duration> {
        const LOAD: i32 = 5;
        const TEST_RUN: i32 = 10;
        // `bpf_attr`, as 64-bit words.
        let bpf = |command: i32, attr: &mut [u64; 8]| {
            // SAFETY: the pointers in `attr` outlive the call, and the kernel only reads through them.
            nix::errno::Errno::result(unsafe {
                libc::syscall(libc::SYS_bpf, command, attr.as_mut_ptr(), size_of_val(attr))
            })
        };
        let (kind, code) = (if self == Self::Xdp { 6 } else { 3 }, [0xb7 | u64::from(self.pass()) << 32, 0x95]);
        let program = bpf(LOAD, &mut [kind | 2 << 32, code.as_ptr() as u64, c"".as_ptr() as u64, 0, 0, 0, 0, 0])?;
        let mut run = [program as u64, frame.len() as u64, frame.as_ptr() as u64, 0, repeats.into(), 0, 0, 0];
        let result = bpf(TEST_RUN, &mut run);
        nix::unistd::close(program as i32)?;
        Ok(result.map(|_| Duration::from_nanos(run[4] >> 32))?)
    }
}
