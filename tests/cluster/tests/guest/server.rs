//! The server is an ordinary member of its step.

use std::path::Path;

use crate::site::{PausedStep, on_site};

/// The value of a line in the text of `/proc/PID/status`.
fn field<'a>(status: &'a str, name: &str) -> &'a str {
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in\n{status}")).trim()
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn has_a_tasks_ids_and_no_privilege() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "");
        let processes = [step.server(0), step.rank(0)];
        let read = |file| processes.map(|process| cluster.on("n0", &format!("cat /proc/{process}/{file}")));

        let [server, rank] = read("status");
        assert_eq!(field(&server, "Uid"), "65534\t65534\t65534\t65534");
        for name in ["Uid", "Gid", "Groups"] {
            assert_eq!(field(&server, name), field(&rank, name), "{name}");
        }
        for name in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
            assert_eq!(field(&server, name), "0000000000000000", "{name}");
        }
        assert_eq!(field(&server, "NoNewPrivs"), "1");

        let stepd = cluster.on("n0", &format!("cat /proc/{}/oom_score_adj", step.stepd(0)));
        assert!(stepd.starts_with('-'), "slurmstepd has no protection that the server could inherit");
        assert_eq!(read("oom_score_adj"), ["0\n", "0\n"]);
        step.finish().assert_ok(2);
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn is_under_the_jobs_core_and_memory_limits() {
    on_site(|cluster| {
        let step = PausedStep::start(cluster, "--mem=200");
        let processes = [step.server(0), step.rank(0)];
        let read = |file| processes.map(|process| cluster.on("n0", &format!("cat /proc/{process}/{file}")));

        let [server, rank] = read("cgroup").map(|line| line.trim().replace("0::", "/sys/fs/cgroup"));
        let of_step = Path::new(&rank).ancestors().find(|path| path.ends_with("step_0")).expect(&rank);
        assert!(Path::new(&server).starts_with(of_step), "the server is in {server}, the rank in {rank}");
        let limit = cluster.on("n0", &format!("cat {}/../memory.max", of_step.display()));
        assert_eq!(limit.trim().parse(), Ok(200 << 20));

        let [server, rank] = read("status");
        assert_eq!(field(&rank, "Cpus_allowed_list"), "0", "the job has one of two CPUs");
        assert_eq!(field(&server, "Cpus_allowed_list"), "0");
        step.finish().assert_ok(2);
    });
}
