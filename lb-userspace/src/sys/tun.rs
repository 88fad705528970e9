//! Interfaces that end with this process. They carry no traffic, and exist so that what is on them ends too.

use std::{fs::File, io};

use super::{network, raw};

pub struct Tun {
    _file: File,
    pub ifindex: u32,
}

impl Tun {
    /// It starts out down.
    pub fn create(name: &str) -> Result<Self, String> {
        let create = || -> io::Result<Self> {
            let file = raw::create_tun(name)?;
            Ok(Self { _file: file, ifindex: nix::net::if_::if_nametoindex(name)? })
        };
        create().map_err(|error| format!("cannot create the interface {name} through {}: {error}", raw::TUN_DEVICE))
    }

    pub fn is_deleted(&self) -> bool {
        network::interface(self.ifindex).is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
    }
}
