//! A tunnel without an Ethernet header, as WireGuard's is, for kernels that have only tun devices.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use anyhow::Result;

use crate::Host;

#[expect(unsafe_code, reason = "a tun device is made by an ioctl")]
fn create(name: &str) -> Result<File> {
    let file = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as i16).to_ne_bytes());
    // SAFETY: the buffer has the size and the layout of an `ifreq`.
    nix::errno::Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })?;
    Ok(file)
}

impl Host {
    /// Gives both hosts a device, which is down. The threads that join them end with the process.
    pub fn tunnel_to(&self, other: &Self, name: &str) -> Result<()> {
        self.slow_tunnel_to(other, name, Duration::ZERO)
    }

    /// The same, holding each packet for a time in each direction.
    pub fn slow_tunnel_to(&self, other: &Self, name: &str, delay: Duration) -> Result<()> {
        let (near, far) = (self.enter(|| create(name))?, other.enter(|| create(name))?);
        for (mut from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
            thread::spawn(move || {
                let mut packet = [0; 2048];
                while let Ok(length) = from.read(&mut packet) {
                    thread::sleep(delay);
                    // A device that is down refuses the packet.
                    let _ = to.write(&packet[..length]);
                }
            });
        }
        Ok(())
    }
}
