//! Why the kernel would not let eBPF serve a VIP, and what the operator can do about it.

use std::{fmt, fs, io};

use nix::errno::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    MapCreation,
    Load,
    Attach,
    SelfTest,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub step: Step,
    cause: String,
    pub errno: Option<Errno>,
    remedy: Option<String>,
}

impl Failure {
    pub fn new(step: Step, error: &anyhow::Error) -> Self {
        let errno = error.chain().find_map(|cause| {
            let from_io = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).map(Errno::from_raw);
            from_io.or(cause.downcast_ref::<Errno>().copied())
        });
        // A verifier log has thousands of lines, and its verdict is at the end.
        let text = format!("{error:#}");
        let is_statistic = |line: &&str| {
            ["verification time", "stack depth", "processed ", "subprog "].iter().any(|start| line.starts_with(start))
        };
        let lines: Vec<_> = text.lines().filter(|line| !is_statistic(line)).collect();
        let cause = match lines.as_slice() {
            [first, _, .., verdict] => format!("{first} ... {verdict}"),
            _ => lines.join(" "),
        };
        Self { step, cause, errno, remedy: errno.and_then(|errno| remedy(step, errno, &Machine::read())) }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = match self.step {
            Step::MapCreation => "map creation",
            Step::Load => "program load",
            Step::Attach => "attach",
            Step::SelfTest => "self-test",
        };
        write!(f, "eBPF {step} failed")?;
        if let Some(errno) = self.errno {
            write!(f, " with {errno:?}")?;
        }
        write!(f, ": {}", self.cause)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl std::error::Error for Failure {}

pub trait During<T> {
    fn during(self, step: Step) -> Result<T, Failure>;
}

impl<T, E: Into<anyhow::Error>> During<T> for Result<T, E> {
    fn during(self, step: Step) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(step, &error.into()))
    }
}

/// The things about this process and kernel that commonly stand in the way.
#[derive(Debug, Default)]
pub struct Machine {
    pub missing_capabilities: Vec<&'static str>,
    pub seccomp: bool,
    pub selinux: bool,
    pub lockdown: bool,
    pub memlock_limited: bool,
}

impl Machine {
    pub fn read() -> Self {
        const SYS_ADMIN: u64 = 1 << 21;
        const NEEDED: [(&str, u64); 4] = [
            ("BPF", 1 << 39 | SYS_ADMIN),
            ("NET_ADMIN", 1 << 12),
            ("PERFMON", 1 << 38 | SYS_ADMIN),
            ("NET_RAW", 1 << 13),
        ];
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let status = read("/proc/self/status");
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let held = field("CapEff:").and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(u64::MAX);
        let memlock = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK);
        Self {
            missing_capabilities: NEEDED.iter().filter(|(_, bits)| held & bits == 0).map(|(name, _)| *name).collect(),
            seccomp: field("Seccomp:") == Some("2"),
            // A container sees no selinuxfs, but it does see its own label.
            selinux: read("/sys/fs/selinux/enforce").trim() == "1"
                || read("/proc/self/attr/current").contains(":container_t:"),
            lockdown: read("/sys/kernel/security/lockdown").contains("[confidentiality]"),
            memlock_limited: memlock.is_ok_and(|(soft, _)| soft < 8 << 20),
        }
    }
}

fn remedy(step: Step, errno: Errno, machine: &Machine) -> Option<String> {
    let denied = matches!(errno, Errno::EPERM | Errno::EACCES);
    let remedy = match errno {
        _ if denied && !machine.missing_capabilities.is_empty() => {
            return Some(format!("grant the capabilities {}", machine.missing_capabilities.join(", ")));
        }
        Errno::EACCES if machine.selinux => "SELinux probably denies it: run with the SELinux type spc_t",
        Errno::EPERM if step == Step::Attach => {
            "another program probably holds the hook exclusively; `lbctl doctor` lists what is there"
        }
        Errno::EPERM if machine.lockdown => "the kernel is in lockdown: boot with lockdown=integrity or none",
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS if machine.seccomp && step == Step::MapCreation => {
            "a seccomp profile probably blocks bpf(2): allow that call"
        }
        Errno::EPERM if machine.memlock_limited => {
            "before Linux 5.11 maps count as locked memory: raise RLIMIT_MEMLOCK"
        }
        Errno::EACCES | Errno::EINVAL | Errno::E2BIG if step == Step::Load => {
            "this kernel lacks a feature that the programs need"
        }
        _ if denied => "a security module probably denies it: look in the audit log",
        Errno::ENOSYS | Errno::ENOPROTOOPT | Errno::EINVAL => "this kernel lacks a feature that the programs need",
        Errno::ENOMEM => "the kernel could not allocate the memory: free some, or raise the container's limit",
        Errno::EBUSY | Errno::EEXIST => "another program holds the XDP hook: use --ingress-hook tc",
        Errno::EOPNOTSUPP | Errno::ERANGE => "the interface's driver cannot do it: use --ingress-hook tc",
        Errno::ENOENT if step == Step::Attach => "a kernel module is probably missing: load sch_ingress and cls_bpf",
        _ => return None,
    };
    Some(remedy.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_traced_to_its_likely_cause() {
        let machine = Machine::default;
        for (errno, machine, expected) in [
            (
                Errno::EPERM,
                Machine { missing_capabilities: vec!["BPF"], selinux: true, ..machine() },
                "capabilities BPF",
            ),
            (Errno::EACCES, Machine { selinux: true, seccomp: true, ..machine() }, "spc_t"),
            (Errno::EPERM, Machine { lockdown: true, ..machine() }, "lockdown"),
            (Errno::EPERM, Machine { memlock_limited: true, ..machine() }, "RLIMIT_MEMLOCK"),
            (Errno::ENOSYS, Machine { seccomp: true, ..machine() }, "seccomp"),
            (Errno::ENOMEM, machine(), "memory"),
        ] {
            let remedy = remedy(Step::MapCreation, errno, &machine).unwrap();
            assert!(remedy.contains(expected), "{remedy}");
        }
    }
}
