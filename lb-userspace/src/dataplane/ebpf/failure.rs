//! Why the kernel would not let eBPF serve a VIP, and what the operator can do about it.

use std::{fmt, fs, io};

use aya::{programs::ProgramError, util::KernelVersion};
use lb_core::frontends::vip::{self, FailureKind};
use nix::errno::Errno;

use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    MapCreation,
    Load,
    Attach,
}

#[derive(Clone, Debug)]
pub struct Failure {
    step: Step,
    kind: FailureKind,
    cause: String,
    errno: Option<Errno>,
    remedy: Option<String>,
}

fn errno_of(error: &anyhow::Error) -> Option<Errno> {
    error.chain().find_map(|cause| {
        let from_io = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).map(Errno::from_raw);
        from_io.or(cause.downcast_ref::<Errno>().copied())
    })
}

fn kind_of(errno: Option<Errno>) -> FailureKind {
    match errno {
        Some(Errno::ENETDOWN | Errno::ENODEV | Errno::ENETUNREACH) => FailureKind::LinkDown,
        Some(errno) if sys::is_shortage(&errno.into()) => FailureKind::Temporary,
        _ => FailureKind::Lasting,
    }
}

/// Whether the node was short of memory, descriptors or threads.
pub fn is_caused_by_shortage(error: &anyhow::Error) -> bool {
    kind_of(errno_of(error)) == FailureKind::Temporary
}

/// A verifier's log has thousands of lines. Its verdict is the last of them that is not a statistic.
fn verdict_of(log: &str) -> Option<&str> {
    const STATISTICS: [&str; 4] = ["verification time", "stack depth", "processed ", "subprog "];
    log.lines().map(str::trim).rfind(|line| !line.is_empty() && !STATISTICS.iter().any(|start| line.starts_with(start)))
}

fn describe(error: &anyhow::Error) -> String {
    let rejection = error.chain().find_map(|cause| match cause.downcast_ref() {
        Some(ProgramError::LoadError { io_error, verifier_log }) => Some((io_error, verifier_log.to_string())),
        _ => None,
    });
    match rejection {
        Some((io_error, log)) => match verdict_of(&log) {
            Some(verdict) => format!("{error}: the verifier says: {verdict}"),
            None => format!("{error}: {io_error}"),
        },
        None => format!("{error:#}").replace('\n', " "),
    }
}

impl Failure {
    pub fn new(step: Step, error: &anyhow::Error) -> Self {
        let errno = errno_of(error);
        // When aya cannot open a pin, it hides the reason, makes a new map, and fails to pin that in the same place.
        if (step, errno) == (Step::MapCreation, Some(Errno::EEXIST)) {
            let cause = "a pinned map could not be opened, probably for want of descriptors".into();
            return Self { step, kind: FailureKind::Temporary, cause, errno: None, remedy: None };
        }
        let remedy = errno.and_then(|errno| remedy(step, errno, &Restrictions::read()));
        Self { step, kind: kind_of(errno), cause: describe(error), errno, remedy }
    }

    /// Marks a failure without an errno as one that is no reason to remove an earlier agent's programs.
    pub fn temporary(self) -> Self {
        Self { kind: FailureKind::Temporary, ..self }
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
        };
        write!(f, "eBPF {step} failed")?;
        if let Some(errno) = self.errno {
            write!(f, " with {errno:?}")?;
        }
        write!(f, ": {}", self.cause)?;
        if let Some(remedy) = &self.remedy {
            write!(f, "; {remedy}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for vip::Failure {
    fn from(failure: Failure) -> Self {
        Self { kind: failure.kind, message: failure.to_string() }
    }
}

/// Names the step during which an error happened.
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
pub struct Restrictions {
    pub missing_capabilities: Vec<&'static str>,
    pub seccomp: bool,
    pub selinux: bool,
    pub lockdown: bool,
    pub memlock_limited: bool,
}

impl Restrictions {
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
            memlock_limited: memlock.is_ok_and(|(soft, _)| soft != libc::RLIM_INFINITY)
                && KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(5, 11, 0)),
        }
    }
}

fn remedy(step: Step, errno: Errno, restrictions: &Restrictions) -> Option<String> {
    let denied = matches!(errno, Errno::EPERM | Errno::EACCES);
    let remedy = match errno {
        _ if denied && !restrictions.missing_capabilities.is_empty() => {
            return Some(format!("grant the capabilities {}", restrictions.missing_capabilities.join(", ")));
        }
        Errno::EACCES if restrictions.selinux => "SELinux probably denies it: run with the SELinux type spc_t",
        Errno::EPERM if step == Step::Attach => {
            "another program probably holds the hook exclusively; `lbctl doctor` lists what is there"
        }
        Errno::EPERM if restrictions.lockdown => "the kernel is in lockdown: boot with lockdown=integrity or none",
        Errno::EPERM if restrictions.memlock_limited => {
            "before Linux 5.11 maps count as locked memory: set LimitMEMLOCK=infinity in the unit of the agent or of the container runtime"
        }
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS if restrictions.seccomp && step == Step::MapCreation => {
            "a seccomp profile probably blocks bpf(2): allow that call"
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
    fn a_pin_that_cannot_be_opened_is_a_shortage_but_a_hook_that_is_taken_is_not() {
        let kind = |step| Failure::new(step, &Errno::EEXIST.into()).kind;
        assert_eq!([Step::MapCreation, Step::Attach].map(kind), [FailureKind::Temporary, FailureKind::Lasting]);
    }

    #[test]
    fn a_refusal_is_traced_to_its_likely_cause() {
        let restrictions = Restrictions::default;
        for (errno, restrictions, expected) in [
            (
                Errno::EPERM,
                Restrictions { missing_capabilities: vec!["BPF"], selinux: true, ..restrictions() },
                "capabilities BPF",
            ),
            (Errno::EACCES, Restrictions { selinux: true, seccomp: true, ..restrictions() }, "spc_t"),
            (Errno::EPERM, Restrictions { lockdown: true, ..restrictions() }, "lockdown"),
            (Errno::EPERM, Restrictions { memlock_limited: true, seccomp: true, ..restrictions() }, "LimitMEMLOCK"),
            (Errno::ENOSYS, Restrictions { seccomp: true, ..restrictions() }, "seccomp"),
            (Errno::ENOMEM, restrictions(), "memory"),
        ] {
            let remedy = remedy(Step::MapCreation, errno, &restrictions).unwrap();
            assert!(remedy.contains(expected), "{remedy}");
        }
    }
}
