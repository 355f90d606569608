//! Reports a crash to slurmstepd, by a line on the standard error.
//!
//! The server starts with every signal blocked, so that those which users send to a step do not affect it.
//! Only the signals of a crash are unblocked.

use fenceline_common::channel::CRASH_LINE;
use std::{
    ffi::{c_int, c_void},
    io::{Cursor, Write},
    mem, ptr,
};

const CRASHES: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
/// The ranks' sockets stay open this long, so slurmstepd can tell a rank whose death caused the crash from
/// one that dies of it.
const LINGER_SECONDS: u32 = 1;

/// Call before any thread starts, since threads inherit the signal mask.
pub fn install_handler() {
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
        // Formatting into the stack takes no lock and allocates nothing. libpmix may have left a line unfinished.
        let mut line = Cursor::new([0u8; 32]);
        let _ = write!(line, "\n{CRASH_LINE}{signal}\n");
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
        libc::sleep(LINGER_SECONDS);
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
