//! Jobs that run to their end.

use crate::site::{SERVER, on_site, srun, wait_for_output};

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn mpi_ranks_talk_within_and_across_nodes() {
    on_site(|cluster| {
        srun(cluster, "-N2 -n4").program("mpi_exchange", "").run().assert_ok(4);
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_node_serves_its_ranks_data_after_its_server_has_gone() {
    on_site(|cluster| {
        let running = srun(cluster, "-N2 -n4").program("late_get", "go").spawn();
        running.wait_for_lines(2, " ok");
        let servers = |node| cluster.on(node, &format!("pgrep -c -x {SERVER} || true"));
        wait_for_output("0", || servers("n1"));
        assert_eq!(servers("n0").trim(), "1");
        cluster.write("go", "");
        running.wait().assert_ok(4);
    });
}

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn a_spawned_step_joins_its_parent_on_both_nodes() {
    on_site(|cluster| {
        let parent = srun(cluster, "-N1 -n1").within("-N2 --exclusive");
        let outcome = parent.program("mpi_spawn.py", "generations 2").run();
        outcome.assert_ok(1).assert_line(&["step 1 rank 0 on n0"]).assert_line(&["step 1 rank 1 on n1"]);
    });
}
