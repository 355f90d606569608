//! Reports a crash to slurmstepd through a pipe. The exit status will not do, because Slurm reaps any child of
//! slurmstepd before Fenceline can ask for it.
//!
//! The server starts with every signal blocked, so that those which users send to a step do not affect it.
//! Only the signals of a crash are unblocked.

use std::{
    ffi::{c_int, c_void},
    mem,
    os::fd::{IntoRawFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicI32, Ordering},
};

const CRASHES: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
/// The ranks' sockets stay open this long, so slurmstepd can tell a rank whose death caused the crash from
/// one that dies of it.
const LINGER_SECONDS: u32 = 1;

static PIPE: AtomicI32 = AtomicI32::new(-1);

/// Call before any thread starts, since threads inherit the signal mask.
pub fn report_to(pipe: OwnedFd) {
    PIPE.store(pipe.into_raw_fd(), Ordering::Relaxed);
    // SAFETY: all zeros is a valid action and set, and the handler makes only async-signal-safe calls.
    unsafe {
        let (mut action, mut crashes): (libc::sigaction, libc::sigset_t) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        for signal in CRASHES {
            libc::sigaction(signal, &action, ptr::null_mut());
            libc::sigaddset(&mut crashes, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &crashes, ptr::null_mut());
    }
}

unsafe extern "C" fn handle(signal: c_int, about: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel's record is valid, and all the calls are async-signal-safe.
    unsafe {
        // `scancel --signal=ABRT` is meant for the ranks.
        if (*about).si_code == libc::SI_USER && (*about).si_pid() == libc::getppid() {
            return;
        }
        libc::write(PIPE.load(Ordering::Relaxed), [signal as u8].as_ptr().cast(), 1);
        libc::sleep(LINGER_SECONDS);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
