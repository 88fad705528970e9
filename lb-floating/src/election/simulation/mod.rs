//! The election on a virtual LAN and clock.

mod lan;
mod properties;
