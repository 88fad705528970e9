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
pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{BPF_ANY, BPF_F_ALLOW_MULTI, BPF_NOEXIST, bpf_attr, bpf_cmd, bpf_link_info, bpf_link_type};

const _: () = assert!(cfg!(target_endian = "little"), "the committed eBPF objects are little-endian");

fn empty_attr() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

fn address_of<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

fn raw_fd(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// # Safety
///
/// Each pointer in `attr` must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the caller vouches for the pointers inside.
    match unsafe { libc::syscall(libc::SYS_bpf, command as i32, &raw mut *attr, size_of::<bpf_attr>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// An attachment of a program. It lasts until its last descriptor and pin are gone.
#[derive(Debug)]
pub struct Link(OwnedFd);

pub struct LinkInfo {
    pub program_id: u32,
    /// The cgroup's id or the interface's index. It is zero once the link is detached or its target deleted.
    pub target: u64,
}

impl Link {
    /// # Safety
    ///
    /// As for [`bpf`], and `command` must return a new descriptor.
    unsafe fn from_command(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<Self> {
        // SAFETY: the caller vouches for both.
        unsafe { bpf(command, attr).map(|fd| Self(OwnedFd::from_raw_fd(fd))) }
    }

    /// `target` is a cgroup's descriptor or an interface's index.
    pub fn create(program: BorrowedFd<'_>, target: u32, hook: AttachType, flags: u32) -> io::Result<Self> {
        let mut attr = empty_attr();
        attr.link_create.__bindgen_anon_1.prog_fd = raw_fd(program);
        attr.link_create.__bindgen_anon_2.target_fd = target;
        attr.link_create.attach_type = hook as u32;
        attr.link_create.flags = flags;
        // SAFETY: there are no pointers, and the result is a new descriptor.
        unsafe { Self::from_command(bpf_cmd::BPF_LINK_CREATE, &mut attr) }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let (path, mut attr) = (CString::new(path.as_os_str().as_bytes())?, empty_attr());
        attr.__bindgen_anon_4.pathname = address_of(path.as_ptr());
        // SAFETY: the path outlives the call, and the result is a new descriptor.
        unsafe { Self::from_command(bpf_cmd::BPF_OBJ_GET, &mut attr) }
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        let (path, mut attr) = (CString::new(path.as_os_str().as_bytes())?, empty_attr());
        attr.__bindgen_anon_4.pathname = address_of(path.as_ptr());
        attr.__bindgen_anon_4.bpf_fd = raw_fd(&self.0);
        // SAFETY: the path outlives the call.
        unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attr).map(drop) }
    }

    /// Swaps the program in one step: no packet or connect finds the hook empty.
    pub fn update(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        let mut attr = empty_attr();
        attr.link_update.link_fd = raw_fd(&self.0);
        attr.link_update.__bindgen_anon_1.new_prog_fd = raw_fd(program);
        // SAFETY: there are no pointers.
        unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut attr).map(drop) }
    }

    pub fn detach(&self) -> io::Result<()> {
        let mut attr = empty_attr();
        attr.link_detach.link_fd = raw_fd(&self.0);
        // SAFETY: there are no pointers.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut attr).map(drop) }
    }

    /// The target means something only for a cgroup, tcx or XDP link.
    pub fn info(&self) -> io::Result<LinkInfo> {
        // SAFETY: the struct holds only integers.
        let (mut info, mut attr) = (unsafe { std::mem::zeroed::<bpf_link_info>() }, empty_attr());
        attr.info.bpf_fd = raw_fd(&self.0);
        attr.info.info_len = size_of_val(&info) as u32;
        attr.info.info = address_of(&raw mut info);
        // SAFETY: the kernel writes at most the stated length into `info`, and every arm of its union is plain integers.
        let target = unsafe {
            bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr)?;
            match info.type_ {
                kind if kind == bpf_link_type::BPF_LINK_TYPE_CGROUP as u32 => info.__bindgen_anon_1.cgroup.cgroup_id,
                kind if kind == bpf_link_type::BPF_LINK_TYPE_XDP as u32 => info.__bindgen_anon_1.xdp.ifindex.into(),
                _ => info.__bindgen_anon_1.tcx.ifindex.into(),
            }
        };
        Ok(LinkInfo { program_id: info.prog_id, target })
    }
}

/// The programs on a hook.
pub struct Attached {
    pub ids: Vec<u32>,
    /// On a cgroup, the program there was attached in a way that admits no other.
    pub exclusive: bool,
}

/// `target` is a cgroup's descriptor or an interface's index.
pub fn attached(target: u32, hook: AttachType) -> io::Result<Attached> {
    let (mut ids, mut attr) = ([0_u32; 64], empty_attr());
    attr.query.__bindgen_anon_1.target_fd = target;
    attr.query.attach_type = hook as u32;
    attr.query.prog_ids = address_of(&raw mut ids);
    attr.query.__bindgen_anon_2.count = ids.len() as u32;
    // SAFETY: the kernel writes at most the stated number of ids, and fills in these two integers.
    let (count, flags) = unsafe {
        bpf(bpf_cmd::BPF_PROG_QUERY, &mut attr)?;
        (attr.query.__bindgen_anon_2.count, attr.query.attach_flags)
    };
    let ids: Vec<u32> = ids.into_iter().take(count as usize).collect();
    Ok(Attached { exclusive: !ids.is_empty() && flags & BPF_F_ALLOW_MULTI == 0, ids })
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
    /// Returns None for a kind of map that has no entries of a plain size, such as a ring.
    pub fn new(data: MapData) -> Result<Option<Self>, MapError> {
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

    /// Writes an entry. A value of another size is cut short or filled up with zeroes.
    pub fn insert(&self, key: &[u8], value: &[u8], replace: bool) -> io::Result<()> {
        let (key, value, mut attr) = (resized(key, self.key_size), resized(value, self.value_size), empty_attr());
        attr.__bindgen_anon_2.map_fd = raw_fd(self.data.fd());
        attr.__bindgen_anon_2.key = address_of(key.as_ptr());
        attr.__bindgen_anon_2.__bindgen_anon_1.value = address_of(value.as_ptr());
        attr.__bindgen_anon_2.flags = if replace { BPF_ANY } else { BPF_NOEXIST }.into();
        // SAFETY: both buffers have the map's sizes.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attr).map(drop) }
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<()> {
        let (key, mut attr) = (resized(key, self.key_size), empty_attr());
        attr.__bindgen_anon_2.map_fd = raw_fd(self.data.fd());
        attr.__bindgen_anon_2.key = address_of(key.as_ptr());
        // SAFETY: the key has the map's size.
        unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, &mut attr).map(drop) }
    }
}

fn resized(bytes: &[u8], size: usize) -> Vec<u8> {
    bytes.iter().copied().chain(iter::repeat(0)).take(size).collect()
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
    let (mut keys, mut values) = (vec![K::default(); BATCH * lengths[0]], vec![V::default(); BATCH * lengths[1]]);
    // This is a hash map's next bucket, or an array's last index. Both have four bytes.
    let mut position = 0_u32;
    let mut is_first = true;
    loop {
        let mut attr = empty_attr();
        // An array starts after the position that it is given, so the first call must give none.
        attr.batch.in_batch = if is_first { 0 } else { address_of(&raw const position) };
        attr.batch.out_batch = address_of(&raw mut position);
        attr.batch.keys = address_of(keys.as_mut_ptr());
        attr.batch.values = address_of(values.as_mut_ptr());
        attr.batch.count = BATCH as u32;
        attr.batch.map_fd = raw_fd(map.fd());
        // SAFETY: by the caller's word, both buffers hold `BATCH` entries. The kernel fills in the count.
        let (result, count) = unsafe { (bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr), attr.batch.count) };
        let is_last = match result {
            Ok(_) => false,
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => true,
            Err(error) => return Err(error),
        };
        for (key, value) in keys.chunks(lengths[0]).zip(values.chunks(lengths[1])).take(count as usize) {
            each(key, value);
        }
        if is_last {
            return Ok(());
        }
        is_first = false;
    }
}
