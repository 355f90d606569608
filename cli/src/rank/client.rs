//! libpmix's client, behind safe calls that cannot hang the caller.

use anyhow::{Context, Result, bail};
use pmix_sys as sys;
use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{error::Error, fmt, mem, ptr, slice, thread};

/// Stands for every rank. The header spells it as an expression, which bindgen does not follow.
pub const WILDCARD: u32 = u32::MAX - 1;

#[derive(Debug, PartialEq)]
pub enum Value {
    Number(u32),
    Size(usize),
    Text(String),
    Bytes(Vec<u8>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fence {
    Barrier,
    Collect,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Only what this node has already, so that direct modex cannot make up for a fence.
    ThisNode,
    AnyNode,
}

/// Names the call that did not return.
#[derive(Debug)]
pub struct Hung(String);

impl fmt::Display for Hung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Hung {}

#[derive(Clone)]
pub struct Client {
    me: sys::pmix_proc_t,
    pub size: u32,
    last_rank_has_left: Arc<AtomicBool>,
    /// Set when this copy's work has timed out. It then makes no more calls, which would mix with the next test's.
    deadline: Instant,
    current_call: Arc<Mutex<String>>,
}

impl Client {
    pub fn connect(timeout: Duration) -> Result<Self> {
        // SAFETY: all zeros is an empty name.
        let me = unsafe { mem::zeroed() };
        let nobody = Self {
            me,
            size: 0,
            last_rank_has_left: Arc::default(),
            deadline: Instant::now(),
            current_call: Arc::default(),
        };
        nobody.within(timeout, |nobody| {
            let mut me = nobody.me;
            // SAFETY: it only fills in `me`.
            nobody.call("PMIx_Init", || unsafe { sys::PMIx_Init(&mut me, ptr::null_mut(), 0) })?;
            let client = Self { me, ..nobody.clone() };
            Ok(Self { size: client.number(WILDCARD, name(sys::PMIX_JOB_SIZE))?, ..client })
        })
    }

    /// Runs `work` on a thread, which is left behind if it takes too long. `PMIX_TIMEOUT` would not
    /// do, since it is the plugin under test that has to honour it.
    pub fn within<T: Send + 'static>(
        &self,
        timeout: Duration,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let client =
            Self { deadline: Instant::now() + timeout, current_call: Arc::default(), ..self.clone() };
        let current_call = client.current_call.clone();
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || drop(sender.send(work(&client))));
        receiver.recv_timeout(timeout).unwrap_or_else(|_| {
            let call = current_call.lock().expect("only assignments hold the lock");
            bail!(Hung(format!("{call} did not return in {} s", timeout.as_secs())))
        })
    }

    pub fn rank(&self) -> u32 {
        self.me.rank
    }

    pub fn leave_out_last_rank(&self) {
        self.last_rank_has_left.store(true, Ordering::Relaxed);
    }

    pub fn remaining_count(&self) -> u32 {
        self.size - u32::from(self.last_rank_has_left.load(Ordering::Relaxed))
    }

    /// The members of a fence over all ranks that are still there.
    pub fn remaining(&self) -> Vec<u32> {
        match self.remaining_count() {
            count if count < self.size => (0..count).collect(),
            _ => vec![WILDCARD],
        }
    }

    /// Puts and commits.
    pub fn publish(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let key = CString::new(key)?;
        let bo = sys::pmix_byte_object_t { bytes: bytes.as_ptr().cast_mut().cast(), size: bytes.len() };
        // SAFETY: all zeros is a value without a type.
        let mut value: sys::pmix_value_t = unsafe { mem::zeroed() };
        value.type_ = sys::PMIX_BYTE_OBJECT as _;
        value.data.bo = bo;
        // SAFETY: it copies the key and the value.
        self.call("PMIx_Put", || unsafe { sys::PMIx_Put(sys::PMIX_GLOBAL as _, key.as_ptr(), &mut value) })?;
        // SAFETY: it has no arguments.
        self.call("PMIx_Commit", || unsafe { sys::PMIx_Commit() })
    }

    pub fn fence(&self, ranks: &[u32], kind: Fence) -> Result<()> {
        let procs: Vec<_> = ranks.iter().map(|&rank| self.proc(rank)).collect();
        let infos = Vec::from_iter((kind == Fence::Collect).then(|| flag(sys::PMIX_COLLECT_DATA)));
        // SAFETY: both arrays outlive the call.
        self.call("PMIx_Fence", || unsafe {
            sys::PMIx_Fence(procs.as_ptr(), procs.len(), first(&infos), infos.len())
        })
    }

    pub fn get(&self, rank: u32, key: &str, reach: Reach) -> Result<Value> {
        let whose = if rank == WILDCARD { "the job".into() } else { format!("rank {rank}") };
        let (call, key, proc) =
            (format!("PMIx_Get of {key} from {whose}"), CString::new(key)?, self.proc(rank));
        let infos = Vec::from_iter((reach == Reach::ThisNode).then(|| flag(sys::PMIX_IMMEDIATE)));
        let mut found = ptr::null_mut();
        // SAFETY: the arguments outlive the call.
        self.call(&call, || unsafe {
            sys::PMIx_Get(&proc, key.as_ptr(), first(&infos), infos.len(), &mut found)
        })?;
        // SAFETY: after a success the value is ours.
        unsafe { take(found) }.with_context(|| format!("{call} gave a value of an unexpected type"))
    }

    pub fn number(&self, rank: u32, key: &str) -> Result<u32> {
        match self.get(rank, key, Reach::ThisNode)? {
            Value::Number(number) => Ok(number),
            _ => bail!("{key} is not a number"),
        }
    }

    pub fn text(&self, rank: u32, key: &str) -> Result<String> {
        match self.get(rank, key, Reach::ThisNode)? {
            Value::Text(text) => Ok(text),
            _ => bail!("{key} is not a string"),
        }
    }

    /// Starts one task of `program`, even if no slot is free. Returns whether it has a namespace of its own.
    pub fn spawn(&self, program: &CStr) -> Result<bool> {
        let mut argv = [program.as_ptr().cast_mut(), ptr::null_mut()];
        let (mut anywhere, mut child) = (flag(sys::PMIX_MAPBY), [0; 256]);
        (anywhere.value.type_, anywhere.value.data.string) =
            (sys::PMIX_STRING as _, c":oversubscribe".as_ptr().cast_mut());
        // SAFETY: all zeros is an empty application. libpmix copies the texts, and a name fits in `child`.
        self.call("PMIx_Spawn", || unsafe {
            let app = sys::pmix_app_t { cmd: argv[0], argv: argv.as_mut_ptr(), maxprocs: 1, ..mem::zeroed() };
            sys::PMIx_Spawn(&anywhere, 1, &app, 1, child.as_mut_ptr())
        })?;
        Ok(child[0] != 0 && child != self.me.nspace)
    }

    pub fn finalize(&self) -> Result<()> {
        // SAFETY: it takes an empty array.
        self.call("PMIx_Finalize", || unsafe { sys::PMIx_Finalize(ptr::null(), 0) })
    }

    pub fn proc(&self, rank: u32) -> sys::pmix_proc_t {
        sys::pmix_proc_t { rank, ..self.me }
    }

    pub fn call(&self, what: &str, call: impl FnOnce() -> sys::pmix_status_t) -> Result<()> {
        if Instant::now() > self.deadline {
            bail!(Hung(format!("no time was left for {what}")));
        }
        *self.current_call.lock().expect("only assignments hold the lock") = what.into();
        match call() {
            0 => Ok(()),
            status => {
                // SAFETY: it returns a static string for any status.
                let name = unsafe { CStr::from_ptr(sys::PMIx_Error_string(status)) };
                bail!("{what}: {}", name.to_string_lossy())
            }
        }
    }
}

/// One of the header's keys, which end in NUL.
pub fn name(key: &'static [u8]) -> &'static str {
    std::str::from_utf8(&key[..key.len() - 1]).expect("keys are ASCII")
}

/// A directive whose value is true. It is filled in here, because libpmix's functions for that differ between
/// versions.
pub fn flag(key: &[u8]) -> sys::pmix_info_t {
    // SAFETY: all zeros is an empty info.
    let mut info: sys::pmix_info_t = unsafe { mem::zeroed() };
    for (slot, &byte) in info.key.iter_mut().zip(key) {
        *slot = byte as _;
    }
    info.value.type_ = sys::PMIX_BOOL as _;
    info.value.data.flag = true;
    info
}

/// libpmix refuses an empty array that is not NULL.
pub fn first<T>(array: &[T]) -> *const T {
    array.first().map_or(ptr::null(), ptr::from_ref)
}

/// # Safety
/// `found` is NULL, or a value that libpmix allocated and that nothing else uses.
unsafe fn take(found: *mut sys::pmix_value_t) -> Option<Value> {
    // SAFETY: by the caller's promise.
    unsafe {
        let value = read(found.as_ref()?);
        sys::PMIx_Value_destruct(found);
        libc::free(found.cast());
        value
    }
}

/// # Safety
/// libpmix made the value.
pub unsafe fn read(sys::pmix_value_t { type_, data }: &sys::pmix_value_t) -> Option<Value> {
    // SAFETY: the type says which field of the union is set.
    unsafe {
        match u32::from(*type_) {
            sys::PMIX_SIZE => Some(Value::Size(data.size)),
            // Slurm's own plugin gives some numbers this type, and MPI libraries accept that.
            sys::PMIX_INT => data.integer.try_into().ok().map(Value::Number),
            sys::PMIX_UINT16 => Some(Value::Number(data.uint16.into())),
            sys::PMIX_UINT32 | sys::PMIX_PROC_RANK => Some(Value::Number(data.uint32)),
            sys::PMIX_PROC => data.proc_.as_ref().map(|proc| Value::Number(proc.rank)),
            sys::PMIX_STRING if !data.string.is_null() => {
                Some(Value::Text(CStr::from_ptr(data.string).to_string_lossy().into()))
            }
            sys::PMIX_BYTE_OBJECT if !data.bo.bytes.is_null() => {
                Some(Value::Bytes(slice::from_raw_parts(data.bo.bytes.cast(), data.bo.size).into()))
            }
            _ => None,
        }
    }
}
