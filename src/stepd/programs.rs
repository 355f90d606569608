//! Starts the programs that lie beside this library, with nothing of slurmstepd's that they do not need.

use crate::durations::CHILD_EXIT_TIMEOUT;
use crate::slurm::Owner;
use crate::step::text::one_line;
use crate::sys::{self, Pidfd};
use nix::errno::Errno;
use nix::fcntl::{self, FcntlArg, FdFlag, OFlag};
use nix::poll::{PollFd, PollFlags};
use nix::sched::{self, CloneFlags};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::{prctl, stat::Mode};
use nix::unistd::{self, Gid, Pid, Uid};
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

/// The programs inherit those of slurmd's variables that start like this, which tune libpmix, hwloc and the loader.
const INHERITED: [&str; 4] = ["PMIX_MCA_", "HWLOC_", "LD_LIBRARY_PATH", "GLIBC_TUNABLES"];
const LONGEST_OUTPUT: usize = 64 << 20;
const NO_NETWORK_NAMESPACE: &[u8] =
    b"the kernel gives it no network namespace, so other users can reach libpmix's own port\n";

pub struct Programs {
    directory: PathBuf,
    pub owner: Owner,
    /// The job's mount namespace, if slurmstepd is outside it.
    job_mounts: Option<Arc<OwnedFd>>,
    /// The programs' whole environment. It comes from slurmd and `PMIxEnv`, and never from the job.
    pub environment: Vec<(OsString, OsString)>,
}

/// What a program printed, and how it ended.
pub struct ProgramResult {
    pub output: Vec<u8>,
    pub errors: String,
    /// `None` if Slurm reaped the program first.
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

    /// `fenceline-server`, as the job's user, in a network namespace of its own and with these descriptors.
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
                unistd::seteuid(unistd::getuid())?;
                // Slurm sends a user's signals to all of slurmstepd's children.
                SigSet::all().thread_set_mask()?;
                // A new session would also be a new scheduling group, apart from the ranks that the program serves.
                unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
                // slurmstepd may be exempt from the out-of-memory killer, and its children should not be.
                let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
                if let Ok(score) = fcntl::open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
                    let _ = unistd::write(score, b"0");
                }
                close_fds::set_fds_cloexec(3, &[]);
                for &descriptor in &inherited {
                    fcntl::fcntl(BorrowedFd::borrow_raw(descriptor), FcntlArg::F_SETFD(FdFlag::empty()))?;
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
                    sched::setns(namespace.as_fd(), CloneFlags::CLONE_NEWNS)?;
                }
                // A slurmd that is not root runs only its own user's jobs.
                if unistd::getuid().is_root() {
                    unistd::setgroups(&groups)?;
                    unistd::setresgid(gid, gid, gid)?;
                }
                unistd::setresuid(uid, uid, uid)?;
                Ok(prctl::set_no_new_privs()?)
            })
        };
        // This comes last, because a change of ids would undo it.
        die_with_this_thread(command);
    }
}

fn die_with_this_thread(command: &mut Command) {
    // SAFETY: it only makes a system call.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}

/// Enters a new network namespace, and brings its loopback interface up. libpmix listens on a port of that
/// interface, and blocks on whoever connects and says nothing, so other users must not reach it.
fn leave_network() -> io::Result<()> {
    if sched::unshare(CloneFlags::CLONE_NEWNET).is_err() {
        // SAFETY: the pointer and the length describe the text.
        unsafe {
            libc::write(libc::STDERR_FILENO, NO_NETWORK_NAMESPACE.as_ptr().cast(), NO_NETWORK_NAMESPACE.len())
        };
        return Ok(());
    }
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // SAFETY: all zeros is a valid request, and this one is of the kind that the call takes.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        Errno::result(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request))?;
    }
    Ok(())
}

/// A child that is killed when this is dropped. Slurm reaps any child, after which its pid may be another
/// process's, so it is signalled only through a pidfd. Without one it dies with the thread that started it.
pub struct Process {
    pub id: u32,
    pidfd: Option<Pidfd>,
}

impl Process {
    /// Takes the command, so that our copies of the child's descriptors are closed.
    pub fn spawn(mut command: Command) -> io::Result<(Self, Child)> {
        let child = command.spawn().map_err(|error| {
            io::Error::new(error.kind(), format!("cannot run {}: {error}", command.get_program().display()))
        })?;
        let is_our_child = |pidfd: &Pidfd| pidfd.peek_exit() != Err(Errno::ECHILD);
        let pidfd = Pidfd::open(child.id() as i32).filter(is_our_child);
        Ok((Self { id: child.id(), pidfd }, child))
    }

    pub fn kill(&self) {
        if let Some(pidfd) = &self.pidfd {
            pidfd.kill();
        }
    }

    fn wait_for_exit(&self) {
        if let Some(pidfd) = &self.pidfd {
            let deadline = Instant::now() + CHILD_EXIT_TIMEOUT;
            let _ =
                sys::wait_until_ready(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], Some(deadline));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        self.wait_for_exit();
        if let Some(pidfd) = &self.pidfd {
            pidfd.reap();
        }
    }
}

/// Runs a program to its end, or kills it at the limit.
pub fn run(mut command: Command, input: &[u8], limit: Duration) -> io::Result<ProgramResult> {
    let mut stdin = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    let ((mut stdout, its_stdout), (stderr, its_stderr)) = (UnixStream::pair()?, UnixStream::pair()?);
    command.stdin(stdin).stdout(OwnedFd::from(its_stdout)).stderr(OwnedFd::from(its_stderr));
    let (process, mut child) = Process::spawn(command)?;

    let deadline = Instant::now() + limit;
    let mut output = Vec::new();
    let mut chunk = [0; 32 << 10];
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
    Ok(ProgramResult { output, errors, status: child.try_wait().ok().flatten() })
}
