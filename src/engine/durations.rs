use std::time::Duration;
const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}
const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

// The engine: waits and their diagnosis.

/// A collective that has waited this long is looked into. Healthy ones are faster, and so cost no message.
pub const STALL_DELAY: Duration = secs(1);
/// The bounds of the time between two checks on a long wait. Within them it follows the settings.
pub const SHORTEST_CHECK_INTERVAL: Duration = ms(250);
pub const LONGEST_CHECK_INTERVAL: Duration = secs(10);
/// The root's wait for the replies to a stall probe. Each level keeps a quarter of its time for the way back.
pub const STALL_PROBE_TIME: Duration = ms(600);
/// The least time between two stall probes of a round, so that many exits at once cause few of them.
pub const STALL_PROBE_PAUSE: Duration = ms(200);
/// A busy node may miss a stall probe. One that is silent for this long is named in the report.
pub const NOTABLE_SILENCE: Duration = secs(2);
/// The report on a slow start-up comes this late, because a collective's report on the same ranks says more.
pub const START_UP_REPORT_DELAY: Duration = secs(3);
/// A request to withdraw may overtake its arrival and be ignored, so it is repeated.
pub const WITHDRAWAL_RETRY: Duration = secs(1);
/// Ranks may agree on new data by means that we cannot see, so an answer to a get is reused only this long.
pub const SNAPSHOT_LIFE: Duration = secs(1);
/// A query for the process table then lists the ranks of nodes that have not answered as silent.
pub const PROC_TABLE_TIME: Duration = secs(5);

// The engine: the end of a step.

/// A task that never used PMIx is announced this late. A step that has no use for PMIx is mostly over by
/// then, and has sent nothing.
pub const NEVER_CONNECTED_DELAY: Duration = ms(500);
/// `scancel` kills ranks by signal too. If Slurm has ended the step within this time, no rank is blamed.
pub const GRACE_PERIOD: Duration = ms(500);
/// Slurm's signal reaches the nodes one by one, and misses those whose tasks are just starting. Ranks that
/// outlive it by this much were not cancelled.
pub const CANCEL_TIME: Duration = secs(2);
/// Before the step is killed, ranks get this long to print their own errors, or a node its report.
pub const PRINT_TIME: Duration = ms(500);
/// Slurm's kill goes through the controller, which may be out of reach. A node then kills its own tasks.
pub const KILL_TASKS_AFTER: Duration = secs(1);
/// A node whose tasks have ended first checks on its neighbours after this long, and then ever more rarely.
pub const FIRST_COMPLETION_CHECK: Duration = secs(1);

// The engine: the job's other steps.

/// Another step gets this long to answer an introduction.
pub const WELCOME_TIME: Duration = secs(20);
/// A step that is just ending may take an introduction and never read it, so Slurm is asked again.
pub const INTRODUCTION_RETRY: Duration = secs(1);
/// For this long a search is taken to have found all steps, which spares the controller.
pub const SEARCH_LIFE: Duration = secs(1);
/// A parent that waits for its child looks for it too. If they have not met by then, the parent has died.
pub const PARENT_TIME: Duration = secs(5);
/// A head's word that its step has ended may overtake data from its other nodes, so it counts this late.
pub const STEP_EXIT_DELAY: Duration = ms(500);
/// The same word may overtake the release of a round, which gets this much longer.
pub const LAST_RELEASE_TIME: Duration = secs(1);
