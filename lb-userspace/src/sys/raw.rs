//! Small calls that no safe wrapper offers.
#![expect(unsafe_code, reason = "these calls have no safe form")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use tokio::io::{Interest, unix::AsyncFd};

/// # Safety
///
/// Any bytes must be a valid `T`.
unsafe fn option<T>(socket: impl AsFd, level: i32, name: i32) -> io::Result<T> {
    // SAFETY: the caller promises that zeroes, and whatever the kernel writes within `len`, are a valid `T`.
    unsafe {
        let mut value: T = std::mem::zeroed();
        let mut len = size_of::<T>() as libc::socklen_t;
        match libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw mut value).cast(), &mut len) {
            0 => Ok(value),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

pub fn tcp_info(socket: impl AsFd) -> io::Result<libc::tcp_info> {
    // SAFETY: `tcp_info` holds only integers.
    unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }
}

/// The cookie by which the kernel programs know this process's network namespace.
pub fn namespace_cookie() -> io::Result<u64> {
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: the option is an integer.
    unsafe { option(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE) }
}

/// Has seccomp answer each later `openat` of the calling thread with ENOENT. Other threads are not affected.
pub fn refuse_to_open_files() -> io::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        instruction(BPF_JMP | BPF_JEQ, libc::SYS_openat as u32, 1),
        instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32, 0),
        instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: the kernel copies the program, which has the length that is given.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// Gives freed memory back to the system, such as what loading the programs took.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Unmaps the program's own code. What runs afterwards is mapped again from the page cache.
pub fn release_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: between these symbols of the linker's lie only read-only pages of the program's file.
    unsafe { libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), libc::MADV_DONTNEED) };
}

/// Has all threads share one heap. By default each gets its own, which then holds freed memory of its own.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Keeps name lookups in a static build from loading the host's NSS modules, which belong to another glibc.
pub fn use_builtin_resolver() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
        }
        // SAFETY: both strings end in a zero, and glibc copies them.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// Makes a packet socket receive one protocol's frames on one interface, and send there.
pub fn bind_to_link(socket: &socket2::Socket, ifindex: u32, ethertype: u16) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: ethertype.to_be(),
        sll_ifindex: ifindex as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the kernel reads exactly the bytes of `address`.
    let result = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// Has a packet socket's frames go straight to the driver, past tc.
pub fn bypass_qdisc(socket: &socket2::Socket) -> io::Result<()> {
    const PACKET_QDISC_BYPASS: libc::c_int = 20;
    let on: libc::c_int = 1;
    // SAFETY: the kernel reads exactly the bytes of `on`.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_PACKET,
            PACKET_QDISC_BYPASS,
            (&raw const on).cast(),
            size_of_val(&on) as u32,
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// Has every segment between a socket and `peer` signed with a key, as in RFC 2385.
pub fn set_md5_key(socket: impl AsFd, peer: std::net::SocketAddr, key: &[u8]) -> io::Result<()> {
    #[repr(C)]
    struct TcpMd5Sig {
        address: socket2::SockAddrStorage,
        flags_and_prefix_len: [u8; 2],
        key_len: u16,
        ifindex: i32,
        key: [u8; libc::TCP_MD5SIG_MAXKEYLEN],
    }
    let (address, key_len) = (socket2::SockAddr::from(peer).as_storage(), key.len() as u16);
    let mut option = TcpMd5Sig { address, flags_and_prefix_len: [0; 2], key_len, ifindex: 0, key: [0; _] };
    option.key.get_mut(..key.len()).ok_or(io::ErrorKind::InvalidInput)?.copy_from_slice(key);
    // SAFETY: the kernel reads exactly the bytes of `option`.
    let result = unsafe {
        let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&option) as u32);
        libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_MD5SIG, (&raw const option).cast(), len)
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

pub const TUN_DEVICE: &str = "/dev/net/tun";

/// Creates a tun interface. The kernel removes it, and its routes, when the file is closed.
pub fn create_tun(name: &str) -> io::Result<std::fs::File> {
    let file = std::fs::File::options().read(true).write(true).open(TUN_DEVICE)?;
    // SAFETY: zeroes are a valid `ifreq`, and the kernel reads and writes only within it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (to, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
            *to = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_TUN_EXCL) as libc::c_short;
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
    };
    Ok(nix::errno::Errno::result(result).map(|_| file)?)
}

/// A type that keeps one descriptor open for as long as it lives.
pub trait OwnsDescriptor: AsRawFd {}
impl OwnsDescriptor for socket2::Socket {}
impl OwnsDescriptor for netlink_sys::Socket {}
impl OwnsDescriptor for aya::maps::RingBuf<aya::maps::MapData> {}
impl<T> OwnsDescriptor for aya_log::EbpfLogger<T> {}

pub fn register<T: OwnsDescriptor>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: each of the types above owns its descriptor, and no caller replaces the owner in place.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}
