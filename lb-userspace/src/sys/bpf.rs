//! The parts of `bpf(2)` that aya lacks: replacing the program under any pinned link, and reading any map in batches.
#![expect(unsafe_code, reason = "bpf(2) takes a union by pointer")]

use std::{
    collections::BTreeMap,
    ffi::CString,
    io, iter,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::{
    Pod,
    maps::{HashMap, IterableMap, MapData, MapError, MapType},
};

const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;
const MAP_LOOKUP_BATCH: i32 = 24;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const LINK_DETACH: i32 = 34;

/// The kernel's `bpf_attach_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    SockOps = 3,
    Connect4 = 10,
    Connect6 = 11,
    PeerName4 = 29,
    PeerName6 = 30,
    Xdp = 37,
    TcxIngress = 46,
    TcxEgress = 47,
}

/// `bpf_attr`, addressed by the byte offsets of its fields.
#[derive(Default)]
#[repr(C, align(8))]
struct Attr([u32; 16]);

impl Attr {
    fn int(mut self, offset: usize, value: u32) -> Self {
        self.0[offset / 4] = value;
        self
    }

    fn fd(self, offset: usize, fd: &impl AsRawFd) -> Self {
        self.int(offset, fd.as_raw_fd() as u32)
    }

    fn pointer<T>(self, offset: usize, pointer: *const T) -> Self {
        let address = pointer.expose_provenance() as u64;
        self.int(offset, address as u32).int(offset + 4, (address >> 32) as u32)
    }

    /// # Safety
    ///
    /// Each pointer must be valid for what `command` does with it.
    unsafe fn call(&mut self, command: i32) -> io::Result<i32> {
        // SAFETY: the caller vouches for the pointers inside.
        match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *self, size_of::<Self>()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }
}

const _: () = assert!(cfg!(target_endian = "little"), "the committed eBPF objects are little-endian");

/// An attachment of a program. It lasts until its last descriptor and pin are gone.
#[derive(Debug)]
pub struct Link(OwnedFd);

impl Link {
    /// `target` is a cgroup's descriptor or an interface's index.
    pub fn create(program: BorrowedFd<'_>, target: u32, hook: Hook, flags: u32) -> io::Result<Self> {
        let mut attr = Attr::default().fd(0, &program).int(4, target).int(8, hook as u32).int(12, flags);
        // SAFETY: there are no pointers, and the result is a new descriptor.
        unsafe { attr.call(LINK_CREATE).map(|fd| Self(OwnedFd::from_raw_fd(fd))) }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call, and the result is a new descriptor.
        unsafe { Attr::default().pointer(0, path.as_ptr()).call(OBJ_GET).map(|fd| Self(OwnedFd::from_raw_fd(fd))) }
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call.
        unsafe { Attr::default().pointer(0, path.as_ptr()).fd(8, &self.0).call(OBJ_PIN).map(drop) }
    }

    /// Swaps the program in one step: no packet or connect finds the hook empty.
    pub fn update(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: there are no pointers.
        unsafe { Attr::default().fd(0, &self.0).fd(4, &program).call(LINK_UPDATE).map(drop) }
    }

    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: there are no pointers.
        unsafe { Attr::default().fd(0, &self.0).call(LINK_DETACH).map(drop) }
    }

    /// The cgroup's id or the interface's index. Zero once the link is detached or its target deleted.
    pub fn target(&self) -> io::Result<u64> {
        const CGROUP_LINK: u64 = 3;
        let mut info = [0_u64; 4];
        let mut attr = Attr::default().fd(0, &self.0).int(4, size_of_val(&info) as u32).pointer(8, &raw mut info);
        // SAFETY: the kernel writes at most the stated length into `info`.
        unsafe { attr.call(OBJ_GET_INFO_BY_FD)? };
        Ok(if info[0] & 0xffff_ffff == CGROUP_LINK { info[2] } else { info[2] & 0xffff_ffff })
    }
}

/// The programs on a hook.
pub struct Attached {
    pub ids: Vec<u32>,
    /// On a cgroup: the program there was attached in a way that admits no other.
    pub exclusive: bool,
}

pub fn attached(target: u32, hook: Hook) -> io::Result<Attached> {
    const ALLOW_MULTI: u32 = 2;
    let mut ids = [0_u32; 64];
    let mut attr = Attr::default().int(0, target).int(4, hook as u32).pointer(16, &raw mut ids).int(24, 64);
    // SAFETY: the kernel writes at most 64 ids.
    unsafe { attr.call(PROG_QUERY)? };
    let ids: Vec<u32> = ids.into_iter().take(attr.0[6] as usize).collect();
    Ok(Attached { exclusive: !ids.is_empty() && attr.0[3] & ALLOW_MULTI == 0, ids })
}

/// Every entry of a hash map. Unlike a walk by key, this does not start again when an entry is deleted under it.
pub fn entries<K: Pod + Default, V: Pod + Default>(map: &HashMap<MapData, K, V>) -> io::Result<Vec<(K, V)>> {
    let mut all = Vec::new();
    // SAFETY: aya has checked that `K` and `V` have the map's sizes.
    unsafe { batches(IterableMap::map(map), [1, 1], |key: &[K], value: &[V]| all.push((key[0], value[0])))? };
    Ok(all)
}

/// A map as bytes, whatever its layout.
pub struct RawMap {
    data: MapData,
    pub key_size: usize,
    value_size: usize,
}

impl RawMap {
    /// None for a kind of map that has no entries of a plain size, such as a ring.
    pub fn open(path: &Path) -> Result<Option<Self>, MapError> {
        let data = MapData::from_pin(path)?;
        let info = data.info()?;
        let plain = matches!(info.map_type()?, MapType::Hash | MapType::LruHash | MapType::Array);
        Ok(plain.then(|| Self { data, key_size: info.key_size() as usize, value_size: info.value_size() as usize }))
    }

    pub fn entries(&self) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut all = BTreeMap::new();
        let each = |key: &[u8], value: &[u8]| drop(all.insert(key.to_vec(), value.to_vec()));
        // SAFETY: the sizes are the kernel's own.
        unsafe { batches(&self.data, [self.key_size, self.value_size], each)? };
        Ok(all)
    }

    /// Writes an entry, or deletes it for None. A value of another size is cut short or filled up with zeroes.
    pub fn set(&self, key: &[u8], value: Option<&[u8]>, replace: bool) -> io::Result<()> {
        const NOEXIST: u32 = 1;
        let fitted = |bytes: &[u8], size| bytes.iter().copied().chain(iter::repeat(0)).take(size).collect::<Vec<_>>();
        let (key, value) = (fitted(key, self.key_size), value.map(|value| fitted(value, self.value_size)));
        let attr = Attr::default().fd(0, &self.data.fd().as_fd()).pointer(8, key.as_ptr());
        let (mut attr, command) = match &value {
            Some(value) => {
                (attr.pointer(16, value.as_ptr()).int(24, if replace { 0 } else { NOEXIST }), MAP_UPDATE_ELEM)
            }
            None => (attr, MAP_DELETE_ELEM),
        };
        // SAFETY: both buffers have the map's sizes.
        unsafe { attr.call(command).map(drop) }
    }
}

/// # Safety
///
/// The map's key must be `lengths[0]` times a `K`, and its value `lengths[1]` times a `V`.
unsafe fn batches<K: Pod + Default, V: Pod + Default>(
    map: &MapData,
    lengths: [usize; 2],
    mut each: impl FnMut(&[K], &[V]),
) -> io::Result<()> {
    const BATCH: usize = 256;
    let fd = map.fd().as_fd();
    let (mut keys, mut values) = (vec![K::default(); BATCH * lengths[0]], vec![V::default(); BATCH * lengths[1]]);
    let mut bucket = 0_u64;
    loop {
        let mut attr = Attr::default()
            .pointer(0, &raw const bucket)
            .pointer(8, &raw mut bucket)
            .pointer(16, keys.as_mut_ptr())
            .pointer(24, values.as_mut_ptr())
            .int(32, BATCH as u32)
            .fd(36, &fd);
        // SAFETY: by the caller's word, both buffers hold `BATCH` entries.
        let last = match unsafe { attr.call(MAP_LOOKUP_BATCH) } {
            Ok(_) => false,
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => true,
            Err(error) => return Err(error),
        };
        keys.chunks(lengths[0]).zip(values.chunks(lengths[1])).take(attr.0[8] as usize).for_each(|(k, v)| each(k, v));
        if last {
            return Ok(());
        }
    }
}
