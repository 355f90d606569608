//! Every duration that shapes behaviour, with its reason. Those that a site can change are settings.

use std::time::Duration;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

// The engine: waits and their diagnosis.

/// A collective that has waited this long is looked into. Healthy ones are faster, and so cost no message.
pub const STALL_DELAY: Duration = seconds(1);
/// The bounds of the time between two checks on a long wait. Within them it follows the settings.
pub const SHORTEST_CHECK_INTERVAL: Duration = millis(250);
pub const LONGEST_CHECK_INTERVAL: Duration = seconds(10);
/// The root's wait for the replies to a stall probe. Each level keeps a quarter of its time for the way back.
pub const STALL_PROBE_TIME: Duration = millis(600);
/// The least time between two stall probes of a round, so that many exits at once cause few of them.
pub const STALL_PROBE_PAUSE: Duration = millis(200);
/// A busy node may miss a stall probe. One that is silent for this long is named in the report.
pub const NOTABLE_SILENCE: Duration = seconds(2);
/// The report on a slow start-up comes this late, because a collective's report on the same ranks says more.
pub const START_UP_REPORT_DELAY: Duration = seconds(3);
/// A request to withdraw may overtake its arrival and be ignored, so it is repeated.
pub const WITHDRAWAL_RETRY: Duration = seconds(1);
/// Ranks may agree on new data by means that we cannot see, so a node reuses an answer to a get only this long.
pub const SNAPSHOT_LIFE: Duration = seconds(1);
/// A query for the process table then lists the ranks of nodes that have not answered as silent.
pub const PROC_TABLE_TIME: Duration = seconds(5);
/// When all of a node's other ranks have waited this long after one has exited, they likely wait for that one.
pub const EXITED_RANK_PATIENCE: Duration = seconds(3);

// The engine: stacks.

/// A request for stacks gets no more time than this, whatever it asks for.
pub const LONGEST_SURVEY: Duration = seconds(600);
/// Each node keeps a tenth of a request's time, and at least this. A neighbour that waits in vain for one of its own
/// uses all the rest, and its answer must still arrive, perhaps through Slurm.
pub const SURVEY_HOP_TIME: Duration = millis(400);
/// The time for the stacks that go into a job's output. It allows for large debug information on a slow file system.
pub const STACKS_TIME: Duration = seconds(20);
/// A timeout ends the step after this long even if the head has not shown them.
pub const STACKS_WAIT: Duration = seconds(25);
/// They are sampled this long before the job's time limit, which leaves them their time.
pub const STACKS_BEFORE_LIMIT: Duration = seconds(30);
/// A shorter step does not ask the controller for that limit.
pub const FIRST_TIME_LIMIT_CHECK: Duration = seconds(10);
/// The limit may be lowered while the job runs, so it is read again this often.
pub const TIME_LIMIT_CHECK_INTERVAL: Duration = seconds(600);

// The engine: the end of a step.

/// A task that never used PMIx is announced this late. A step that has no use for PMIx is mostly over by
/// then, and has sent nothing.
pub const NEVER_CONNECTED_DELAY: Duration = millis(500);
/// `scancel` kills ranks by signal too. If Slurm has ended the step within this time, no rank is blamed.
pub const GRACE_PERIOD: Duration = millis(500);
/// After a rank has left without finalizing, its node's tasks get this long to exit or do the same. Slurm's own
/// plugin gives them a second.
pub const UNFINALIZED_EXIT_TIME: Duration = millis(1200);
/// Slurm's signal reaches the nodes one by one, and misses those whose tasks are just starting. Ranks that
/// outlive it by this much were not cancelled.
pub const CANCEL_TIME: Duration = seconds(2);
/// Before the step is killed, a node gets this long to print a report that srun did not take.
pub const PRINT_TIME: Duration = millis(500);
/// Under a shell, a program that has aborted gets this long to exit, before the step is ended for it.
pub const ABORT_EXIT_TIME: Duration = seconds(5);
/// Slurm's kill goes through the controller, which may be out of reach. A node then kills its own tasks.
pub const KILL_TASKS_AFTER: Duration = seconds(1);
/// A node whose tasks have ended first checks on its neighbours after this long, and then ever more rarely.
pub const FIRST_COMPLETION_CHECK: Duration = seconds(1);

// The engine: the job's other steps.

/// Another step gets this long to answer an introduction.
pub const WELCOME_TIME: Duration = seconds(20);
/// A step that is just ending may take an introduction and never read it, so Slurm is asked again.
pub const INTRODUCTION_RETRY: Duration = seconds(1);
/// For this long a search is taken to have found all steps, which spares the controller.
pub const SEARCH_LIFE: Duration = seconds(1);
/// A parent that waits for its child looks for it too. If they have not met by then, the parent has died.
pub const PARENT_TIME: Duration = seconds(5);
/// A head's word that its step has ended may overtake data from its other nodes, so it counts this late.
pub const STEP_EXIT_DELAY: Duration = millis(500);
/// The same word may overtake the release of a round, which gets this much longer.
pub const LAST_RELEASE_TIME: Duration = seconds(1);

// Links between nodes.

/// How long a connection may take to prove the step's secret, and a delivery from Slurm may pause. A busy
/// node needs seconds, and a caller that says nothing must not keep its place for ever.
pub const HANDSHAKE_TIMEOUT: Duration = seconds(15);
/// A host that is up answers a TCP connect sooner than this, unless a firewall drops it.
pub const DIAL_UNANSWERED: Duration = millis(700);
/// The pause after a failed dial. It is short, since a reset link mostly comes back at once, and then doubles.
pub const DIAL_PAUSE_FIRST: Duration = millis(50);
/// Where the doubling ends, so that a peer that comes back is soon found.
pub const DIAL_PAUSE_LONGEST: Duration = seconds(2);
/// The pause between dials once a firewall is known to be in the way. Firewalls seldom change during a step.
pub const DIAL_PAUSE_WHEN_BLOCKED: Duration = seconds(30);
/// How long messages wait for a connection before they go through Slurm. A peer that refuses is most likely
/// still starting, and will dial this node when it has.
pub const RELAY_DELAY: Duration = seconds(1);
/// The same wait after a connection has broken or a firewall has been seen, when a late start is not the cause.
pub const RELAY_DELAY_AFTER_TROUBLE: Duration = millis(100);
/// The pause after Slurm has failed to deliver. It doubles, since each try costs the peer's slurmd an RPC.
pub const RELAY_PAUSE_FIRST: Duration = millis(100);
/// Where that doubling ends.
pub const RELAY_PAUSE_LONGEST: Duration = seconds(4);
/// Frames also go through a third node when a peer has left a ping unanswered for this long, and through another one
/// if the first brings no answer in this time. A live peer answers sooner, and timeouts of a few seconds leave room.
pub const DETOUR_DELAY: Duration = seconds(1);
/// The wait for that answer doubles up to this, since a frozen peer gives none.
pub const DETOUR_PAUSE_LONGEST: Duration = seconds(8);
/// A peer is gone if its host refuses dials for this long, and Slurm cannot reach it either. A firewall that is being
/// reloaded looks the same for a few seconds. A host that does not answer at all is left to the failure detector.
pub const GONE_WHEN_REFUSING: Duration = seconds(10);
/// A connection whose bytes the peer's host has not taken for this long is given up, so that its frames go through
/// Slurm. TCP alone would try for a quarter of an hour.
pub const UNACKNOWLEDGED_TIMEOUT: Duration = seconds(10);
/// How long a finished node tries to get its last messages out, and then waits for its calls into Slurm. The
/// step cannot complete meanwhile.
pub const SHUTDOWN_TIMEOUT: Duration = seconds(5);

// A node's calls to srun, the controller and `fenceline status`.

/// A report that ends the step waits for this connection, so a firewall in front of srun must show quickly.
pub const SRUN_CONNECT_TIMEOUT: Duration = seconds(1);
/// srun answers at once unless it is suspended, or blocked on its terminal.
pub const SRUN_ANSWER_TIMEOUT: Duration = seconds(5);
/// After a failed call srun is not called for this long, so that each report is not delayed anew.
pub const SRUN_PAUSE_AFTER_FAILURE: Duration = seconds(10);
/// A spawn waits for srun without a limit. After this much silence TCP checks that srun's host is still there.
pub const SRUN_KEEPALIVE_IDLE: Duration = seconds(10);
/// The time between those checks.
pub const SRUN_KEEPALIVE_INTERVAL: Duration = seconds(5);
/// All nodes of a spawned step report their start at once, and srun may drop some. They call again after this.
pub const START_REPORT_PAUSE: Duration = seconds(1);
/// How long a lost rank's report waits to learn whether the step was cancelled. A slow controller must not
/// delay the report.
pub const CANCEL_CHECK_TIMEOUT: Duration = millis(500);
/// Calls into Slurm wait this long for slurmstepd to finish forking. A node that is stuck there must still
/// reach its peers and end the step.
pub const FORK_WAIT: Duration = millis(250);
/// Replies to `fenceline status` go out one at a time, so an address that does not answer is given up.
pub const STATUS_REPLY_TIMEOUT: Duration = seconds(5);

// Tasks.

/// While the engine waits for something, a node looks this often whether Slurm has suspended the job.
pub const SUSPENSION_POLL_INTERVAL: Duration = seconds(1);
/// A forked task waits this long for the event loop to release it, and then starts anyway.
pub const TASK_RELEASE_TIMEOUT: Duration = seconds(30);
/// How often Slurm's record of a task is read where no pidfd tells of its exit.
pub const TASK_POLL_INTERVAL: Duration = millis(50);
/// When Slurm has reaped a task before its status could be read, Slurm records that status within moments.
pub const TASK_STATUS_DELAY: Duration = millis(5);
/// A client that disconnects is usually the task itself, whose exit status makes a better report. So the
/// disconnect is held back for this long.
pub const TASK_EXIT_WAIT: Duration = millis(300);

// The PMIx server and the other programs that slurmstepd runs.

/// However short the job's timeout is, the server gets this long to start, perhaps from a slow file system.
pub const SERVER_START_LEAST: Duration = seconds(60);
/// From a sign of work to the probe of libpmix's thread, and from that to the first look at the thread's
/// state. A busy step is probed no more often.
pub const SERVER_PROBE_DELAY: Duration = millis(500);
/// How often the server's threads are sampled while a probe is unanswered. The wait is counted in samples, so
/// no time passes while slurmstepd itself does not run.
pub const SERVER_SAMPLE_INTERVAL: Duration = seconds(1);
/// A server that leaves a probe unanswered, and shows no progress for this long, is stuck.
pub const SERVER_STUCK_AFTER: Duration = seconds(8);
/// A rank's death can crash libpmix, so a crash is reported only after this wait for such a death. The
/// crashed server keeps the ranks' sockets open for longer, so a rank that dies meanwhile is not its victim.
pub const SERVER_CRASH_WAIT: Duration = millis(300);
/// How long the server outlives the last task, if it has yet to read that rank's last bytes. From 25.05 Slurm
/// waits for the server, and in the end drains the node.
pub const SERVER_GRACE: Duration = seconds(1);
/// A killed child that has not exited by then is stuck in the kernel, and is left behind.
pub const CHILD_EXIT_TIMEOUT: Duration = seconds(1);
/// Discovering the hardware can hang in a GPU driver.
pub const TOPOLOGY_TIMEOUT: Duration = seconds(20);
/// A failed discovery is not tried again for this long, so that one step pays for the hang, and not every one.
pub const TOPOLOGY_FAILURE_KEPT: Duration = seconds(3600);
/// The ranks may leave many files, on a shared file system.
pub const CLEAN_UP_TIMEOUT: Duration = seconds(60);
/// The step's end waits this long for its record, since the log may be on a file system that hangs.
pub const STEP_LOG_TIMEOUT: Duration = seconds(5);
/// Whoever can read the log can lock it, so after this long the record is written without the lock.
pub const STEP_LOG_LOCK_WAIT: Duration = seconds(1);

// Reports and spawning, in srun.

/// A rank that loses its peer to a signal often aborts, and that can reach srun first. So an abort is held this long,
/// which covers the grace period and the check for a cancel at the node of the death.
pub const ABORT_DELAY: Duration = seconds(1);
/// After the step's last task, srun waits this long at most for nodes that may yet say why the ranks died.
pub const LAST_REPORT_WAIT: Duration = seconds(2);
/// How long a spawn waits for free slots. Earlier children may have disconnected and not yet exited.
pub const SPAWN_ROOM_WAIT: Duration = seconds(5);
/// How often it asks the controller meanwhile.
pub const SPAWN_ROOM_POLL_INTERVAL: Duration = millis(125);
/// After a spawned step's last task, its srun waits this long for nodes that have yet to report their start. It is
/// time enough for all their tries.
pub const START_REPORT_WAIT: Duration = seconds(5);
/// Slurm may keep a step waiting without end, and the spawning rank needs an answer.
pub const SPAWN_START_TIMEOUT: Duration = seconds(120);
