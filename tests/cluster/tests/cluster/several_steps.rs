//! Steps of one job meet; those of other jobs cannot.

use std::collections::BTreeSet;
use std::fs;

use fenceline_cluster_tests::{Cluster, Job, Libpmix, Outcome, Running, Suite, wait_for};

use crate::paused_job::{PausedJob, firewall};
use crate::spawn::yield_when_idle;

const SHARED: [&str; 2] = ["-N2 -n4 -w n0,n1", "-N2 -n3 -w n1,n2"];
const DISJOINT: [&str; 2] = ["-N2 -n4 -w n0,n1", "-N2 -n3 -w n2,n3"];
const RANK_A_NODE: [&str; 2] = ["-N2 -n2 -w n0,n1", "-N2 -n2 -w n1,n2"];

/// A job that holds some CPUs of four nodes.
struct Allocation<'a>(&'a Cluster, String);

impl<'a> Allocation<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let _ = fs::remove_file(cluster.work().join("go"));
        let granted = cluster.run("salloc --no-shell -N4 --ntasks-per-node=4 --mem=100 2>&1");
        let id = granted.lines().find_map(|line| line.strip_prefix("salloc: Granted job allocation "));
        Self(cluster, id.unwrap().into())
    }

    fn step(&self, layout: &str) -> Job<'a> {
        yield_when_idle(self.0.srun(&format!("--jobid={} --overlap {layout}", self.1)))
    }

    fn pair(&self, layouts: [&str; 2], actions: [&str; 2]) -> [Running; 2] {
        [(0, "a b"), (1, "b a")].map(|(side, names)| {
            self.step(layouts[side]).program("two_steps", names).args(actions[side]).spawn()
        })
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn mpi_steps_connect_by_file_and_by_name() {
    let cluster = Cluster::start(4);
    let job = Allocation::new(&cluster);
    for (layouts, nodes) in [(SHARED, "shared"), (DISJOINT, "disjoint")] {
        for way in ["file", "name"] {
            let start = |layout, role| {
                job.step(layout).program("mpi_spawn.py", &format!("port {role} {way} {nodes}-{way}")).spawn()
            };
            let (server, client) = (start(layouts[0], "accept"), start(layouts[1], "connect"));
            client.wait().assert_ok(3);
            server.wait().assert_ok(4);
        }
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_connect_fails_when_the_ports_step_ends() {
    let cluster = Cluster::start(4);
    let job = Allocation::new(&cluster);
    let start =
        |layout, role| job.step(layout).program("mpi_spawn.py", &format!("port {role} file address")).spawn();
    let (server, client) = (start("-w n0 -n1", "open"), start("-w n1 -n1", "connect"));
    // The two steps have met once they have a link.
    wait_for(|| {
        let links = cluster
            .on("n1", "ss -Htn state established dst 10.77.0.2 '( sport >= 61000 or dport >= 61000 )'");
        (!links.is_empty()).then_some(()).ok_or("no link".into())
    });
    cluster.write("go", "");
    server.wait().assert_ok(1);
    let outcome = client.wait();
    assert!(outcome.assert_failed().reports()[0].contains("cannot connect to its port: step"), "{outcome}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn gets_fences_groups_and_events_cross_steps() {
    let cluster = Cluster::start(4);
    let mut contexts = BTreeSet::new();
    let job = Allocation::new(&cluster);
    for layouts in [SHARED, DISJOINT] {
        for actions in ["get fence connect events disconnect", "collect fence", "get collect fence", "group"]
        {
            let [a, b] = job.pair(layouts, [actions; 2]).map(|step| step.wait());
            let lines = a.assert_ok(4).stdout.lines().chain(b.assert_ok(3).stdout.lines());
            contexts.extend(lines.filter(|line| line.starts_with("context")).map(String::from));
        }
    }
    assert_eq!(contexts.len(), 2, "each group has one context id, and no other has it: {contexts:?}");
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_that_ends_or_dies_fails_those_who_wait_on_it() {
    let cluster = Cluster::start(4);
    for leaving in ["fence pause", "fence pause abort"] {
        for call in ["fence", "get"] {
            let job = Allocation::new(&cluster);
            let [waiter, leaver] = job.pair(RANK_A_NODE, [&format!("fence failing-{call}"), leaving]);
            leaver.wait_for_lines(2, "pausing");
            cluster.write("go", "");
            leaver.wait().assert_code(if leaving.ends_with("abort") { 7 } else { 0 });
            let outcome = waiter.wait();
            outcome.assert_code(0).assert_ranks_ok(0..2);
            assert_eq!(outcome.stdout.matches(&format!("{call}: failed")).count(), 2, "{outcome}");
        }
    }
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_abort_ends_a_connected_step_and_spares_a_disconnected_one() {
    let cluster = Cluster::start(4);
    let job = Allocation::new(&cluster);
    let [bystander, aborter] = job.pair(SHARED, ["connect fence pause", "connect fence abort"]);
    aborter.wait().assert_code(7);
    bystander.wait().assert_failed().assert_report(&["is connected to, was aborted or killed"]);

    let [bystander, aborter] =
        job.pair(SHARED, ["connect disconnect fence pause", "connect disconnect fence abort"]);
    aborter.wait().assert_code(7);
    cluster.write("go", "");
    bystander.wait().assert_ok(4);
    cluster.assert_clean();
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_that_uses_none_of_this_calls_no_other() {
    let cluster = Cluster::start(4);
    let job = Allocation::new(&cluster);
    let neighbour = PausedJob::start(&cluster, job.step("-N2 -n2 -w n0,n1"), 2);
    for node in ["n0", "n1"] {
        firewall(&cluster, node, "ip saddr { 10.77.0.4, 10.77.0.5 } counter");
    }
    job.step("-N2 -n4 -w n2,n3").program("mpi_exchange", "").run().assert_ok(4);
    for node in ["n0", "n1"] {
        let rules = cluster.on(node, "nft list ruleset");
        assert!(rules.contains("counter packets 0 "), "{rules}");
    }
    neighbour.finish().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn another_job_or_user_neither_sees_names_nor_joins() {
    let cluster = Cluster::start(4);
    let job = Allocation::new(&cluster);
    let [a, b] = job.pair(SHARED, ["connect pause disconnect"; 2]);
    let line = a.wait_for_lines(4, "pausing in ").remove(0);
    let arguments = format!("outsider a {}", line.trim_start_matches("pausing in "));
    for user in ["nobody", "bob"] {
        let outsider = cluster.srun("-N1 -n1 -w n0 --mem=100").user(user).program("two_steps", &arguments);
        outsider.run().assert_code(0).assert_ranks_ok([0]);
    }
    cluster.write("go", "");
    a.wait().assert_ok(4);
    b.wait().assert_ok(3);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_first_get_from_another_step_may_name_a_rank_that_it_lacks() {
    let cluster = Cluster::builder(4).scrambling_freed_memory().start();
    let [a, b] = Allocation::new(&cluster).pair(RANK_A_NODE, ["get-from-nobody fence"; 2]);
    a.wait().assert_ok(2);
    b.wait().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_head_calls_slurm_only_once_its_ids_have_stopped_changing() {
    let cluster = Cluster::start(4);
    let (source, dir) = (cluster.program("changing_ids.c"), cluster.dir().display());
    cluster.on(
        "head",
        &format!(
            "umask 022; release=$(srun --version | awk -F '[ .]' '{{ print $2 * 65536 + $3 * 256 + $4 }}')
             gcc -shared -fPIC -DRELEASE=$release -o {source}.so {source}
             echo required {source}.so >{dir}/plugstack.conf"
        ),
    );
    let job = Allocation::new(&cluster);
    for _ in 0..5 {
        let [a, b] = job.pair(DISJOINT, ["get fence"; 2]).map(|step| step.wait());
        a.assert_ok(4);
        b.assert_ok(3);
    }
    cluster.assert_clean();
}

/// Whether `PMIx_Resolve_peers` finds another step's ranks, which takes libpmix 5.0.7 in both server and rank.
#[derive(Clone, Copy, PartialEq)]
enum Peers {
    Found,
    Unknown,
}

impl Peers {
    fn of_suite() -> Self {
        if Suite::current() == Suite::Bookworm { Self::Unknown } else { Self::Found }
    }

    /// Asserts that each of the `askers` has printed another step's `placement`: its nodes, each with its ranks.
    #[track_caller]
    fn assert_resolved(self, outcome: &Outcome, who: &str, askers: usize, placement: &[(&str, &str)]) {
        let entry =
            |&(node, ranks): &(_, _)| format!("{node}={}", if self == Self::Found { ranks } else { "?" });
        let seen = Vec::from_iter(placement.iter().map(entry)).join(" ");
        for rank in 0..askers {
            outcome.assert_line(&[&format!("{who} of {rank}: {seen}.")]);
        }
    }
}

/// The ranks run with the libpmix in `preload`, if that names one.
fn parents_and_children_resolve_each_other(cluster: &Cluster, preload: &str, peers: Peers) {
    let parents = cluster.srun("-N4 -n4").within("-N4 --exclusive").env("SLURM_PMIX_TREE_WIDTH", "2");
    let running = parents.args(&format!("env LD_PRELOAD={preload}")).program("family", "n2:1,n3 3").spawn();
    running.wait_for_lines(7, " of ");
    cluster.write("go", "");
    let outcome = running.wait();
    outcome.assert_ok(4);
    peers.assert_resolved(&outcome, "children", 4, &[("n2", "0"), ("n3", "1,2")]);
    let of_parents = [("n0", "0"), ("n1", "1"), ("n2", "2"), ("n3", "3")];
    peers.assert_resolved(&outcome, "parents", 3, &of_parents);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn every_parent_and_child_resolves_the_other_step() {
    let cluster = Cluster::builder(4).scrambling_freed_memory().start();
    parents_and_children_resolve_each_other(&cluster, "", Peers::of_suite());
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn parents_and_children_resolve_each_other_with_other_versions_of_libpmix() {
    for (server, ranks, peers) in [
        ("5.0.6", "5.0.6", Peers::Unknown),
        ("5.0.8", "5.0.6", Peers::Unknown),
        ("6.1.0", "6.1.0", Peers::Found),
    ] {
        let cluster = Cluster::builder(4).libpmix(Libpmix::Conda(server)).start();
        parents_and_children_resolve_each_other(&cluster, &cluster.libpmix(Libpmix::Conda(ranks)), peers);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn steps_resolve_each_other_before_and_after_they_connect() {
    let cluster = Cluster::builder(4).scrambling_freed_memory().start();
    let (job, peers) = (Allocation::new(&cluster), Peers::of_suite());
    for actions in ["resolve fence", "resolve-nobody resolve fence", "connect resolve disconnect"] {
        let [a, b] = job.pair(SHARED, [actions; 2]).map(|step| step.wait());
        peers.assert_resolved(a.assert_ok(4), "others", 4, &[("n1", "0,1"), ("n2", "2")]);
        peers.assert_resolved(b.assert_ok(3), "others", 3, &[("n0", "0,1"), ("n1", "2,3")]);
    }
}
