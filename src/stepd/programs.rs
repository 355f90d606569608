//! Starts the programs that lie beside this library, with nothing of slurmstepd's that they do not need.

use crate::net::Owner;
use crate::step::text::one_line;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Gid, MemfdFlags, Mode, OFlags, Uid, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use rustix::thread::{self, LinkNameSpaceType};
use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read, Seek, Write},
    mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    os::unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

/// Of slurmd's variables, those that tune libpmix, hwloc and the loader.
const INHERITED: [&str; 4] = ["PMIX_MCA_", "HWLOC_", "LD_LIBRARY_PATH", "GLIBC_TUNABLES"];
const LONGEST_OUTPUT: usize = 64 << 20;
const NO_NETWORK_NAMESPACE: &[u8] =
    b"the kernel gives it no network namespace, so other users can reach libpmix's own port\n";

pub struct Programs {
    directory: PathBuf,
    pub owner: Owner,
    /// The job's mount namespace, if slurmstepd is outside it.
    job_mounts: Option<Arc<OwnedFd>>,
    /// The site's, from slurmd and `PMIxEnv`.
    pub environment: Vec<(OsString, OsString)>,
}

/// What a program printed, and how it ended, unless Slurm reaped it first.
pub struct Finished {
    pub output: Vec<u8>,
    pub errors: String,
    pub status: Option<ExitStatus>,
}

impl Programs {
    pub fn new(
        directory: PathBuf,
        owner: Owner,
        job_mounts: Option<OwnedFd>,
        site: &[(String, String)],
    ) -> Self {
        let is_inherited =
            |name: &OsString| INHERITED.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()));
        let site = site.iter().map(|(name, value)| (name.into(), value.into()));
        let environment = env::vars_os().filter(|(name, _)| is_inherited(name)).chain(site).collect();
        Self { directory, owner, job_mounts: job_mounts.map(Arc::new), environment }
    }

    /// Whether the job's `/tmp` and `/dev/shm` are other ones than slurmstepd's.
    pub fn job_has_own_mounts(&self) -> bool {
        self.job_mounts.is_some()
    }

    /// `fenceline-topology`, with slurmstepd's own ids.
    pub fn topology(&self) -> Command {
        let mut command = self.command("fenceline-topology", Vec::new());
        die_with_this_thread(&mut command);
        command
    }

    /// `fenceline-server`, as the job's user, for a short task.
    pub fn as_user(&self) -> Command {
        let mut command = self.command("fenceline-server", Vec::new());
        self.become_user(&mut command);
        command
    }

    /// The same, in a network of its own and with these descriptors.
    pub fn server(&self, inherited: Vec<RawFd>) -> Command {
        let mut command = self.command("fenceline-server", inherited);
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(leave_network) };
        self.become_user(&mut command);
        command
    }

    fn command(&self, name: &str, inherited: Vec<RawFd>) -> Command {
        let mut command = Command::new(self.directory.join(name));
        command.env_clear().envs(self.environment.iter().cloned()).current_dir("/").stdin(Stdio::null());
        // SAFETY: it only makes system calls, and the descriptors are open until the spawn returns.
        unsafe {
            command.pre_exec(move || {
                // While Slurm forks the tasks, slurmstepd has the user's effective id.
                thread::set_thread_res_uid(None, process::getuid(), None)?;
                // Slurm sends a user's signals to all of slurmstepd's children.
                let mut all = mem::zeroed();
                libc::sigfillset(&mut all);
                libc::sigprocmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
                process::setsid()?;
                // The kernel may be told to spare slurmstepd when memory runs out.
                let score = rustix::fs::open(
                    c"/proc/self/oom_score_adj",
                    OFlags::WRONLY | OFlags::CLOEXEC,
                    Mode::empty(),
                );
                let _ = score.and_then(|score| rustix::io::write(score, b"0"));
                close_fds::set_fds_cloexec(3, &[]);
                for &descriptor in &inherited {
                    fcntl_setfd(BorrowedFd::borrow_raw(descriptor), FdFlags::empty())?;
                }
                Ok(())
            })
        };
        command
    }

    fn become_user(&self, command: &mut Command) {
        let (uid, gid) = (Uid::from_raw(self.owner.uid), Gid::from_raw(self.owner.gid));
        let groups: Vec<_> = self.owner.groups.iter().copied().map(Gid::from_raw).collect();
        let job_mounts = self.job_mounts.clone();
        // SAFETY: it only makes system calls.
        unsafe {
            command.pre_exec(move || {
                if let Some(namespace) = &job_mounts {
                    thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
                }
                // A slurmd that is not root runs only its own user's jobs.
                if process::getuid().is_root() {
                    thread::set_thread_groups(&groups)?;
                    thread::set_thread_res_gid(gid, gid, gid)?;
                }
                thread::set_thread_res_uid(uid, uid, uid)?;
                Ok(thread::set_no_new_privs(true)?)
            })
        };
        // Last, because a change of ids undoes it.
        die_with_this_thread(command);
    }
}

fn die_with_this_thread(command: &mut Command) {
    // SAFETY: it only makes a system call.
    unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// libpmix listens on a port of the loopback interface, and blocks on whoever connects and says nothing.
fn leave_network() -> io::Result<()> {
    // SAFETY: the request is plain data, and the other arguments are as the calls want them.
    unsafe {
        if libc::unshare(libc::CLONE_NEWNET) != 0 {
            libc::write(
                libc::STDERR_FILENO,
                NO_NETWORK_NAMESPACE.as_ptr().cast(),
                NO_NETWORK_NAMESPACE.len(),
            );
            return Ok(());
        }
        let socket =
            rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        if libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A child that is killed when this is dropped. Slurm reaps any child, after which its id may be another
/// process's, so it is never signalled by that. Without pidfds it dies with the thread that started it.
pub struct Process {
    pub id: u32,
    pidfd: Option<OwnedFd>,
}

impl Process {
    /// Takes the command, so that our copies of the child's descriptors are closed.
    pub fn spawn(mut command: Command) -> io::Result<(Self, Child)> {
        let child = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {}: {error}", command.get_program().display()))
        })?;
        let is_our_child = |pidfd: &OwnedFd| {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            process::waitid(WaitId::PidFd(pidfd.as_fd()), options).err() != Some(rustix::io::Errno::CHILD)
        };
        let pidfd =
            process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok().filter(is_our_child);
        Ok((Self { id: child.id(), pidfd }, child))
    }

    pub fn kill(&self) {
        if let Some(pidfd) = &self.pidfd {
            let _ = process::pidfd_send_signal(pidfd, Signal::KILL);
        }
    }

    fn wait_for_exit(&self) {
        // One that is stuck in the kernel is left behind.
        const EXIT_TIME: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
        if let Some(pidfd) = &self.pidfd {
            let _ = poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&EXIT_TIME));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        self.wait_for_exit();
        if let Some(pidfd) = &self.pidfd {
            let _ =
                process::waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        }
    }
}

/// Runs a program to its end, or kills it at the limit.
pub fn run(mut command: Command, input: &[u8], limit: Duration) -> io::Result<Finished> {
    let mut stdin = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    let ((mut stdout, its_stdout), (stderr, its_stderr)) = (UnixStream::pair()?, UnixStream::pair()?);
    command.stdin(stdin).stdout(OwnedFd::from(its_stdout)).stderr(OwnedFd::from(its_stderr));
    let (process, mut child) = Process::spawn(command)?;

    let (deadline, mut output, mut chunk) = (Instant::now() + limit, Vec::new(), [0; 32 << 10]);
    let too_slow =
        || io::Error::new(io::ErrorKind::TimedOut, format!("it took more than {} s", limit.as_secs()));
    loop {
        let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        stdout.set_read_timeout(Some(left.ok_or_else(too_slow)?))?;
        match stdout.read(&mut chunk) {
            Ok(0) => break,
            Ok(count) if output.len() < LONGEST_OUTPUT => output.extend_from_slice(&chunk[..count]),
            Ok(_) => return Err(io::Error::other(format!("it printed more than {LONGEST_OUTPUT} bytes"))),
            Err(error) if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
    }
    stderr.set_nonblocking(true)?;
    let count = (&stderr).read(&mut chunk).unwrap_or(0);
    let errors = one_line(&String::from_utf8_lossy(&chunk[..count]), 1000);
    process.wait_for_exit();
    Ok(Finished { output, errors, status: child.try_wait().ok().flatten() })
}
