//! Builds and reads libpmix's arrays of keys and values.

use crate::sys;
use std::{
    any::Any,
    ffi::{CStr, CString, c_char},
    time::Duration,
};

type Data = sys::pmix_value__bindgen_ty_1;

pub enum Value {
    Bool(bool),
    U16(u16),
    U32(u32),
    Rank(u32),
    Text(String),
    Infos(Infos),
    Procs(Vec<sys::pmix_proc_t>),
    Topology(sys::pmix_topology_t),
    Size(usize),
    Proc(Box<sys::pmix_proc_t>),
    Tasks(Vec<TaskRow>),
    /// Bytes that libpmix takes over and frees.
    OwnedByLibpmix(Vec<u8>),
}

/// A row of the process table.
pub struct TaskRow {
    pub proc: sys::pmix_proc_t,
    pub host: String,
    pub program: String,
    pub pid: i32,
    pub exit_code: i32,
    pub state: u8,
}

/// An array for libpmix to read. It owns all that its entries point to.
#[derive(Default)]
pub struct Infos {
    entries: Vec<sys::pmix_info_t>,
    owned: Vec<Box<dyn Any>>,
}

impl Infos {
    pub fn with(mut self, key: &CStr, value: Value) -> Self {
        self.add(key, value);
        self
    }

    pub fn add(&mut self, key: &CStr, value: Value) {
        let (kind, data) = match value {
            Value::Bool(flag) => (sys::PMIX_BOOL, Data { flag }),
            Value::U16(uint16) => (sys::PMIX_UINT16, Data { uint16 }),
            Value::U32(uint32) => (sys::PMIX_UINT32, Data { uint32 }),
            Value::Rank(rank) => (sys::PMIX_PROC_RANK, Data { rank }),
            Value::Text(text) => {
                (sys::PMIX_STRING, Data { string: self.keep(c_string(text)).as_ptr().cast_mut() })
            }
            Value::Infos(infos) => {
                self.owned.extend(infos.owned);
                self.array(sys::PMIX_INFO, infos.entries)
            }
            Value::Size(size) => (sys::PMIX_SIZE, Data { size }),
            Value::Proc(proc) => (sys::PMIX_PROC, Data { proc_: self.keep(*proc) }),
            Value::Tasks(rows) => {
                let mut text = |text: String| self.keep(c_string(text)).as_ptr().cast_mut();
                let row = |TaskRow { proc, host, program, pid, exit_code, state }| sys::pmix_proc_info_t {
                    proc_: proc,
                    hostname: text(host),
                    executable_name: text(program),
                    pid,
                    exit_code,
                    state,
                };
                let rows = rows.into_iter().map(row).collect();
                self.array(sys::PMIX_PROC_INFO, rows)
            }
            Value::OwnedByLibpmix(bytes) => (sys::PMIX_BYTE_OBJECT, Data { bo: malloc_copy(&bytes) }),
            Value::Procs(procs) => self.array(sys::PMIX_PROC, procs),
            Value::Topology(topology) => (sys::PMIX_TOPO, Data { topo: self.keep(topology) }),
        };
        let value = sys::pmix_value_t { type_: kind as u16, data };
        self.entries.push(sys::pmix_info_t { key: fixed(key.to_bytes()), flags: 0, value });
    }

    /// Adds another array's value without copying it. That array must outlive this one; see [`Self::hold`].
    pub fn borrow(&mut self, key: &CStr, entry: Entry<'_>) {
        self.entries.push(sys::pmix_info_t { key: fixed(key.to_bytes()), ..*entry.0 });
    }

    /// Keeps `owner` alive for as long as this array.
    pub fn hold(&mut self, owner: impl Any) {
        self.keep(owner);
    }

    fn array<T: 'static>(&mut self, kind: i32, mut items: Vec<T>) -> (i32, Data) {
        let array = sys::pmix_data_array_t {
            type_: kind as u16,
            size: items.len(),
            array: items.as_mut_ptr().cast(),
        };
        self.keep(items);
        (sys::PMIX_DATA_ARRAY, Data { darray: self.keep(array) })
    }

    pub fn keep<T: 'static>(&mut self, value: T) -> &mut T {
        self.owned.push(Box::new(value));
        self.owned.last_mut().and_then(|kept| kept.downcast_mut()).expect("just pushed")
    }

    pub fn entries(&mut self) -> &mut [sys::pmix_info_t] {
        &mut self.entries
    }

    /// The array and its length, as libpmix takes them.
    pub fn raw(&mut self) -> (*mut sys::pmix_info_t, usize) {
        (
            if self.entries.is_empty() { std::ptr::null_mut() } else { self.entries.as_mut_ptr() },
            self.entries.len(),
        )
    }
}

fn malloc_copy(bytes: &[u8]) -> sys::pmix_byte_object_t {
    // SAFETY: the copy goes to fresh memory of its size.
    unsafe {
        let copy = libc::malloc(bytes.len()).cast::<u8>();
        assert!(!copy.is_null(), "out of memory");
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        sys::pmix_byte_object_t { bytes: copy.cast(), size: bytes.len() }
    }
}

/// A string that libpmix allocated and left for us to free.
pub struct MallocText(*mut c_char);

impl MallocText {
    /// # Safety
    /// `text` is null, or comes from `malloc` and holds a NUL.
    pub unsafe fn own(text: *mut c_char) -> Option<Self> {
        (!text.is_null()).then_some(Self(text))
    }

    pub fn as_c_str(&self) -> &CStr {
        // SAFETY: `own` requires a terminated string.
        unsafe { CStr::from_ptr(self.0) }
    }
}

impl Drop for MallocText {
    fn drop(&mut self) {
        // SAFETY: `own` requires memory from `malloc`.
        unsafe { libc::free(self.0.cast()) }
    }
}

/// The text up to its first NUL, if it has one.
pub fn c_string(text: impl Into<Vec<u8>>) -> CString {
    let mut bytes = text.into();
    bytes.truncate(memchr::memchr(0, &bytes).unwrap_or(bytes.len()));
    CString::new(bytes).unwrap_or_default()
}

/// Reads a fixed-size character field, such as a key or a namespace's name.
pub fn text_in(field: &[c_char]) -> &CStr {
    // SAFETY: `c_char` and `u8` have one layout.
    let bytes = unsafe { std::slice::from_raw_parts(field.as_ptr().cast(), field.len()) };
    CStr::from_bytes_until_nul(bytes).unwrap_or_default()
}

/// Makes a fixed-size character field that ends with a NUL. Text that does not fit is cut off.
pub fn fixed<const N: usize>(text: &[u8]) -> [c_char; N] {
    let mut field = [0; N];
    for (slot, &byte) in field[..N - 1].iter_mut().zip(text) {
        *slot = byte as c_char;
    }
    field
}

/// # Safety
/// `start` is null, or points to `length` values that outlive `'a`.
pub unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: by the caller's promise.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// # Safety
/// `text` is null, or a terminated string that outlives `'a`.
pub unsafe fn c_str<'a>(text: *const c_char) -> &'a CStr {
    // SAFETY: by the caller's promise.
    if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } }
}

/// # Safety
/// `list` is null, or an array of strings that ends with a null and outlives `'a`.
pub unsafe fn c_strs<'a>(list: *const *mut c_char) -> Vec<&'a CStr> {
    // SAFETY: no element past the null is read.
    let element =
        |index| (!list.is_null()).then(|| unsafe { *list.add(index) }).filter(|text| !text.is_null());
    // SAFETY: by the caller's promise.
    (0..).map_while(element).map(|text| unsafe { CStr::from_ptr(text) }).collect()
}

/// One entry of an array that libpmix made, so its type tag can be trusted.
#[derive(Clone, Copy)]
pub struct Entry<'a>(&'a sys::pmix_info_t);

impl<'a> Entry<'a> {
    pub fn key(self) -> &'a CStr {
        text_in(&self.0.key)
    }

    pub fn raw(self) -> &'a sys::pmix_info_t {
        self.0
    }

    pub fn is_required(self) -> bool {
        self.0.flags & (sys::PMIX_INFO_REQD | sys::PMIX_INFO_REQD_PROCESSED) as u32
            == sys::PMIX_INFO_REQD as u32
    }

    fn kind(self) -> i32 {
        self.0.value.type_.into()
    }

    /// A key without a value counts as true.
    pub fn flag(self) -> bool {
        match self.kind() {
            sys::PMIX_UNDEF => true,
            // SAFETY: the tag names the member.
            sys::PMIX_BOOL => (unsafe { self.0.value.data.uint8 }) != 0,
            _ => self.number().is_some_and(|number| number != 0),
        }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        // SAFETY: the tag names the member.
        (self.kind() == sys::PMIX_BYTE_OBJECT)
            .then(|| unsafe { slice(self.0.value.data.bo.bytes.cast(), self.0.value.data.bo.size) })
    }

    /// An environment variable, as `NAME=value`.
    pub fn assignment(self) -> Option<Vec<u8>> {
        let data = &self.0.value.data;
        // SAFETY: the tag names the member.
        (self.kind() == sys::PMIX_ENVAR).then(|| unsafe {
            [c_str(data.envar.envar).to_bytes(), c_str(data.envar.value).to_bytes()].join(&b'=')
        })
    }

    /// Takes any integer type, because applications do not keep to the one that the standard gives for a key.
    pub fn number(self) -> Option<i64> {
        let data = &self.0.value.data;
        // SAFETY: the tag names the member.
        unsafe {
            Some(match self.kind() {
                sys::PMIX_INT | sys::PMIX_INT32 | sys::PMIX_STATUS => data.int32.into(),
                sys::PMIX_UINT | sys::PMIX_UINT32 | sys::PMIX_PROC_RANK => data.uint32.into(),
                sys::PMIX_INT16 => data.int16.into(),
                sys::PMIX_UINT16 => data.uint16.into(),
                sys::PMIX_INT8 => data.int8.into(),
                sys::PMIX_UINT8 | sys::PMIX_DATA_RANGE | sys::PMIX_PERSIST => data.uint8.into(),
                sys::PMIX_INT64 => data.int64,
                sys::PMIX_UINT64 => data.uint64.try_into().ok()?,
                sys::PMIX_SIZE => data.size.try_into().ok()?,
                _ => return None,
            })
        }
    }

    pub fn text(self) -> Option<&'a CStr> {
        // SAFETY: the tag names the member.
        (self.kind() == sys::PMIX_STRING).then(|| unsafe { c_str(self.0.value.data.string) })
    }

    /// One process, or an array of them.
    pub fn procs(self) -> &'a [sys::pmix_proc_t] {
        // SAFETY: the tags name the member and the elements.
        unsafe {
            if self.kind() == sys::PMIX_PROC {
                slice(self.0.value.data.proc_, 1)
            } else {
                self.array(sys::PMIX_PROC)
            }
        }
    }

    /// # Safety
    /// `T` is the C type of `element`.
    unsafe fn array<T>(self, element: i32) -> &'a [T] {
        if self.kind() != sys::PMIX_DATA_ARRAY {
            return &[];
        }
        // SAFETY: the tag names the member.
        let array = unsafe { self.0.value.data.darray.as_ref() };
        // SAFETY: the array's tag names its elements.
        array
            .filter(|array| i32::from(array.type_) == element)
            .map_or(&[], |array| unsafe { slice(array.array.cast(), array.size) })
    }
}

/// An array that libpmix made.
#[derive(Clone, Copy)]
pub struct Directives<'a>(&'a [sys::pmix_info_t]);

impl<'a> Directives<'a> {
    /// # Safety
    /// `start` is null, or points to `length` entries of libpmix's making that outlive `'a`.
    pub unsafe fn new(start: *const sys::pmix_info_t, length: usize) -> Self {
        // SAFETY: by the caller's promise.
        Self(unsafe { slice(start, length) })
    }

    pub fn iter(self) -> impl Iterator<Item = Entry<'a>> {
        self.0.iter().map(Entry)
    }

    pub fn get(self, key: &CStr) -> Option<Entry<'a>> {
        self.iter().find(|entry| entry.key() == key)
    }

    pub fn flag(self, key: &CStr) -> bool {
        self.get(key).is_some_and(Entry::flag)
    }

    pub fn number(self, key: &CStr) -> Option<i64> {
        self.get(key)?.number()
    }

    /// The caller's `PMIX_TIMEOUT`. Zero means no limit, and gives `None`.
    pub fn timeout(self) -> Option<Duration> {
        let seconds = self.number(sys::PMIX_TIMEOUT).filter(|&seconds| seconds > 0)?;
        Some(Duration::from_secs(seconds.min(u32::MAX.into()) as u64))
    }

    /// Whether the caller requires something that is not among `known`.
    pub fn require_more_than<'k>(self, known: impl IntoIterator<Item = &'k &'k CStr> + Clone) -> bool {
        self.iter().filter(|entry| entry.is_required()).any(|entry| {
            entry.key() != sys::PMIX_TIMEOUT && known.clone().into_iter().all(|&key| key != entry.key())
        })
    }
}
