//! A virtual machine at 192.0.2.21 on the lab's bridge, with Debian's own kernel and a security module.

use std::{
    cell::RefCell,
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use super::{Console, WORK_DIR, made, stage_work_dir};
use crate::{Lab, Process, eventually, output, within};

/// Emulation is slow.
const PATIENCE: Duration = Duration::from_secs(300);
const END: &str = "end of script, status ";

#[derive(Clone, Copy, Debug)]
pub enum SecurityModule {
    SeLinux,
    AppArmor,
}

pub struct Guest<'a> {
    lab: &'a Lab,
    /// This is a root shell on the first serial port.
    shell: RefCell<BufReader<UnixStream>>,
    qemu: Process,
}

fn file(lab: &Lab, name: &str) -> PathBuf {
    lab.dir.join(format!("guest.{name}"))
}

impl<'a> Guest<'a> {
    /// Boots a new disk. `files` are put beside the release, under their own names.
    pub fn boot(lab: &'a Lab, module: SecurityModule, files: &[&Path]) -> Result<Self> {
        lab.switch.sh("ip tuntap add port21 mode tap; ip link set port21 master br0 up")?;
        output(
            Command::new("cp").arg("--sparse=always").arg(made("LB_GUEST_DIR")?.join("disk")).arg(file(lab, "disk")),
        )?;
        let work = file(lab, "work");
        stage_work_dir(&work)?;
        for path in files {
            fs::copy(path, work.join(path.file_name().unwrap_or_default()))?;
        }
        output(Command::new("tar").arg("-cf").arg(file(lab, "tar")).arg("-C").arg(work).arg("."))?;
        let guest = Self::power_on(lab, module)?;
        guest.sh("tar -xf /dev/vdb").map(|_| guest)
    }

    fn power_on(lab: &'a Lab, module: SecurityModule) -> Result<Self> {
        let (made, shown) = (made("LB_GUEST_DIR")?, |name| file(lab, name).display().to_string());
        let security = match module {
            SecurityModule::SeLinux => "security=selinux enforcing=1",
            SecurityModule::AppArmor => "security=apparmor selinux=0",
        };
        let mut qemu = lab.switch.command("qemu-system-x86_64");
        qemu.args("-accel tcg -cpu max -smp 2 -m 2G -display none -no-reboot".split(' '));
        qemu.arg("-kernel").arg(made.join("kernel")).arg("-initrd").arg(made.join("initramfs"));
        qemu.args([
            "-append",
            &format!("root=/dev/vda rw console=ttyS1 mitigations=off systemd.debug_shell=ttyS0 {security}"),
        ]);
        qemu.args(["-drive", &format!("if=virtio,format=raw,cache=unsafe,file={}", shown("disk"))]);
        qemu.args(["-drive", &format!("if=virtio,format=raw,readonly=on,file={}", shown("tar"))]);
        qemu.args(["-nic", "tap,ifname=port21,script=no,downscript=no,model=virtio-net-pci,mac=02:00:00:00:00:15"]);
        qemu.args([
            "-serial",
            &format!("unix:{},server=on", shown("shell")),
            "-serial",
            &format!("file:{}", shown("log")),
        ]);
        let qemu = lab.spawn("qemu", &mut qemu)?;
        let shell = eventually("QEMU to listen", || Ok(UnixStream::connect(file(lab, "shell"))?))?;
        shell.set_read_timeout(Some(PATIENCE))?;
        let mut shell = BufReader::new(shell);
        shell.read_until(b'#', &mut Vec::new()).context("the guest gave no prompt")?;
        shell.get_mut().write_all(b"stty -echo -onlcr; PS1= PS2= TERM=dumb\n")?;
        let guest = Self { lab, shell: RefCell::new(shell), qemu };
        guest.sh("true")?;
        within(PATIENCE, "the guest to boot", || guest.sh("systemctl is-active multi-user.target"))?;
        Ok(guest)
    }

    /// Cuts the power once the disk is written, and boots again.
    pub fn reboot(mut self, module: SecurityModule) -> Result<Self> {
        self.sh("sync")?;
        self.qemu.signal(nix::sys::signal::Signal::SIGKILL)?;
        self.qemu.wait()?;
        Self::power_on(self.lab, module)
    }
}

impl Console for Guest<'_> {
    fn sh(&self, script: &str) -> Result<String> {
        let mut shell = self.shell.borrow_mut();
        let quoted = format!("mkdir -p {WORK_DIR}; cd {WORK_DIR}\n{script}").replace('\'', r"'\''");
        writeln!(
            shell.get_mut(),
            "HOME=/root bash -eo pipefail -c '{quoted}' < /dev/null > /run/printed 2>&1; s=$?; cat /run/printed; printf '\\n{END}%s\\n' $s"
        )?;
        let mut printed = String::new();
        loop {
            let mut line = Vec::new();
            ensure!(
                shell.read_until(b'\n', &mut line).with_context(|| format!("`{script}` hangs"))? > 0,
                "the guest is off"
            );
            let line = String::from_utf8_lossy(&line);
            if let Some(status) = line.strip_prefix(END) {
                ensure!(status.trim() == "0", "in the guest, `{}` ended with {status}{printed}", script.trim());
                printed.pop();
                return Ok(printed);
            }
            printed += &line;
        }
    }
}
