//! Packs and unpacks values with libpmix's own functions, so that they cross between nodes as opaque bytes.

use super::{info, info::Directives, library::Libpmix};
use crate::sys;
use bytes::Bytes;
use std::{
    ffi::{CStr, c_void},
    mem::MaybeUninit,
    ptr,
};

/// Packs values, one call to libpmix for each.
struct Packer<'a> {
    libpmix: &'a Libpmix,
    buffer: sys::pmix_data_buffer_t,
}

impl<'a> Packer<'a> {
    pub fn new(libpmix: &'a Libpmix) -> Self {
        Self { libpmix, buffer: Default::default() }
    }

    /// # Safety
    /// The values are valid, and of the C type that `kind` names.
    unsafe fn pack<T>(&mut self, values: &[T], kind: i32) -> Option<()> {
        let (source, count) = (values.as_ptr().cast_mut().cast(), values.len() as i32);
        // SAFETY: by the caller's promise; libpmix only reads the value.
        let status =
            unsafe { self.libpmix.PMIx_Data_pack(ptr::null(), &mut self.buffer, source, count, kind as u16) };
        (status == sys::PMIX_SUCCESS).then_some(())
    }

    pub fn entry(&mut self, entry: info::Entry<'_>) -> Option<()> {
        // SAFETY: libpmix made the entry.
        unsafe { self.pack(std::slice::from_ref(entry.raw()), sys::PMIX_INFO) }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: libpmix keeps the buffer's fields true.
        unsafe { info::slice(self.buffer.base_ptr.cast(), self.buffer.bytes_used) }
    }
}

impl Drop for Packer<'_> {
    fn drop(&mut self) {
        // SAFETY: it is null or from `malloc`.
        unsafe { libc::free(self.buffer.base_ptr.cast()) }
    }
}

/// `None` if one of the entries is of a type that libpmix cannot pack.
pub fn pack_entries<'a>(
    libpmix: &Libpmix,
    entries: impl IntoIterator<Item = info::Entry<'a>>,
) -> Option<Bytes> {
    let mut packer = Packer::new(libpmix);
    entries.into_iter().try_for_each(|entry| packer.entry(entry))?;
    Some(Bytes::copy_from_slice(packer.bytes()))
}

/// The bytes by which a key appears in a rank's packed data. libpmix puts a header before whatever it packs,
/// so the key is packed once and twice, and the difference is the key alone.
pub fn packed_key(libpmix: &Libpmix, key: &CStr) -> Option<Bytes> {
    let mut one = Packer::new(libpmix);
    let mut two = Packer::new(libpmix);
    // SAFETY: the pointers are to a terminated string.
    unsafe {
        one.pack(&[key.as_ptr()], sys::PMIX_STRING)?;
        two.pack(&[key.as_ptr(); 2], sys::PMIX_STRING)?;
    }
    two.bytes().get(one.bytes().len()..).map(Bytes::copy_from_slice)
}

/// What follows a packed 32-bit number and a byte object.
pub fn after_number_and_bytes<'a>(libpmix: &Libpmix, mut bytes: &'a [u8]) -> Option<&'a [u8]> {
    // SAFETY: the types match and are plain C data, and libpmix leaves the object's bytes to us.
    unsafe {
        unpack::<u32>(libpmix, &mut bytes, sys::PMIX_UINT32)?;
        libc::free(
            unpack::<sys::pmix_byte_object_t>(libpmix, &mut bytes, sys::PMIX_BYTE_OBJECT)?.bytes.cast(),
        );
    }
    Some(bytes)
}

/// Takes one value off the front of `bytes`.
///
/// # Safety
/// `T` is at least as large as the C type that `kind` names, and any bits are a valid `T`.
unsafe fn unpack<T>(libpmix: &Libpmix, bytes: &mut &[u8], kind: i32) -> Option<T> {
    if bytes.is_empty() {
        return None;
    }
    let start = bytes.as_ptr_range().start.cast_mut().cast();
    let end = bytes.as_ptr_range().end.cast_mut().cast();
    let mut buffer = sys::pmix_data_buffer_t {
        base_ptr: start,
        pack_ptr: end,
        unpack_ptr: start,
        bytes_allocated: bytes.len(),
        bytes_used: bytes.len(),
    };
    let (mut value, mut count) = (MaybeUninit::<T>::zeroed(), 1);
    // SAFETY: libpmix only reads the bytes, and writes one value.
    let status = unsafe {
        libpmix.PMIx_Data_unpack(
            ptr::null(),
            &mut buffer,
            value.as_mut_ptr().cast::<c_void>(),
            &mut count,
            kind as u16,
        )
    };
    *bytes = bytes.get((buffer.unpack_ptr as usize).checked_sub(start as usize)?..)?;
    // SAFETY: by the caller's promise.
    (status == sys::PMIX_SUCCESS).then(|| unsafe { value.assume_init() })
}

/// Entries that were packed one by one, perhaps on several nodes.
pub struct Unpacked {
    libpmix: &'static Libpmix,
    entries: Vec<sys::pmix_info_t>,
}

// SAFETY: it owns all that its entries point to.
unsafe impl Send for Unpacked {}

impl Unpacked {
    /// Stops at the first entry that cannot be read.
    pub fn new(libpmix: &'static Libpmix, mut bytes: &[u8]) -> Self {
        // SAFETY: the type matches, and is plain C data.
        let entries = std::iter::from_fn(|| unsafe { unpack(libpmix, &mut bytes, sys::PMIX_INFO) });
        Self { libpmix, entries: entries.collect() }
    }

    pub fn directives(&self) -> Directives<'_> {
        // SAFETY: libpmix made the entries.
        unsafe { Directives::new(self.entries.as_ptr(), self.entries.len()) }
    }
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        for entry in &mut self.entries {
            // SAFETY: libpmix made the value, and it is freed once.
            unsafe { self.libpmix.PMIx_Value_destruct(&mut entry.value) };
        }
    }
}
