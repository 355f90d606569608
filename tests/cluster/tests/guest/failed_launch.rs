//! A launch can fail after the server has started and before any task has. The server must go then too.

use crate::site::on_site;

#[test]
#[cfg_attr(not(guest), ignore = "needs a guest: run make guest-test")]
fn an_output_file_that_cannot_be_opened_drains_no_node() {
    on_site(|cluster| {
        let outcome = cluster.attempt("nobody", "timeout 50 srun --mpi=pmix -N2 -n2 -o /absent/%t.out true");
        assert_ne!(outcome.assert_failed().code, 124, "srun hung{outcome}");
        assert!(cluster.log("n0").contains("/absent/"), "{outcome}");
    });
}
