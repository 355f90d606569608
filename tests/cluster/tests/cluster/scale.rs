//! What keeps a large or a long step cheap.

use std::{fs, thread, time::Duration};

use fenceline_cluster_tests::{Cluster, Suite, repository, wait_for};

use crate::command::fenceline;

/// A script that prints the context switches of each of Fenceline's threads in slurmstepd.
const CONTEXT_SWITCHES: &str = r#"for pid in $(pgrep -x slurmstepd); do for thread in /proc/$pid/task/*; do
    case $(cat $thread/comm) in fenceline*) grep -H ctxt_switches $thread/status ;; esac
done; done 2>/dev/null || true"#;

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_idle_step_does_not_wake() {
    let cluster = Cluster::start(3);
    let fence = cluster.program("fence");
    let script = format!("{fence} data 1024 && flock gate true");
    let gate = fs::File::create(cluster.write("gate", "")).unwrap();
    gate.lock().unwrap();
    let job = cluster.srun("-N3 -n6 sh -c").arg(&script).limit(120).spawn();
    job.wait_for_lines(6, " ok");

    let switches = || cluster.nodes().map(|node| cluster.on(&node, CONTEXT_SWITCHES)).collect::<Vec<_>>();
    // The fence's last acknowledgements and timers come first.
    wait_for(|| {
        let before = switches();
        assert!(before.iter().all(|threads| !threads.is_empty()), "a node has no thread of Fenceline's");
        thread::sleep(Duration::from_secs(6));
        let after = switches();
        if after == before { Ok(()) } else { Err(format!("threads still wake:\n{before:#?}\n{after:#?}")) }
    });
    drop(gate);
    job.wait().assert_ok(6);
}

/// `tests/abi` does this with the machine's own libpmix; here it is the suite's.
#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_client_reads_a_step_of_100_000_ranks() {
    let cluster = Cluster::start(1);
    for source in
        ["include/fenceline.h", "tests/programs/rank.h", "tests/abi/large_step.c", "tests/abi/reader.c"]
    {
        let text = fs::read_to_string(repository().join(source)).unwrap();
        cluster.write(source.rsplit('/').next().unwrap(), &text);
    }
    cluster.run(
        "gcc -D_GNU_SOURCE -o large_step large_step.c
        gcc -D_GNU_SOURCE -o reader reader.c $(pkg-config --cflags --libs pmix)",
    );
    let shared = match Suite::current() {
        Suite::Bookworm => "ds21,hash",
        Suite::Trixie => "shmem2,hash",
        Suite::Forky => "hash",
    };
    for (wrapper, store) in [("", shared), ("/usr/bin/env", "hash")] {
        let printed = cluster
            .run(&format!("./large_step ../plugin/libfenceline.so $(mktemp -d) {wrapper} $PWD/reader"));
        assert!(printed.contains(&format!("store {store}\nrank 99999 ok")), "{printed}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_bench_command_reports_every_size() {
    let cluster = Cluster::start(3);
    let bench = |options| cluster.srun("-N3 -n6").arg(&fenceline(&cluster)).arg("bench").args(options).run();
    let table = bench("--rounds 7 --sizes 1024,0,65536,4000000000");
    table.assert_code(0).assert_quiet().assert_line(&["Plugin: Fenceline", "6 ranks"]);
    for row in ["0 7 ", "1024 7 ", "65536 7 ", "4000000000 too large"] {
        table.assert_line(&[row]);
    }
    bench("--json --sizes 1").assert_code(0).assert_line(&[r#""fences":[{"bytes":1,"milliseconds":["#]);
}

fn limit_open_files(cluster: &Cluster, limit: u32) {
    cluster.on("n0", &format!("prlimit --pid $(pgrep -x slurmd) --nofile={limit}:{limit}"));
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_of_512_ranks_starts_with_4096_descriptors() {
    let cluster = Cluster::builder(1).cpus(512).start();
    limit_open_files(&cluster, 4096);
    cluster.srun("-n512").limit(300).program("store", "8").run().assert_ok(512);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn too_few_descriptors_give_a_line_and_the_node_serves_on() {
    let cluster = Cluster::start(1);
    limit_open_files(&cluster, 256);
    let run = |options| cluster.srun(options).program("store", "8").run();
    run("-n33").assert_failed().assert_report(&["33 tasks need 263 open files, and slurmd's limit is 256"]);
    run("-n32").assert_ok(32);
    run("-n44 --output=rank%t --error=rank%t.errors").assert_code(0).assert_quiet();
    cluster.assert_clean();
}
