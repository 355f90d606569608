//! Gets of values that no fence has carried.

use crate::variant::in_every_variant;

fn absent_key_is_refused(whose: &str) {
    in_every_variant(|v| {
        v.srun().program("modex", "absent").arg(whose).run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn every_rank_fetches_from_every_rank() {
    in_every_variant(|v| {
        v.srun().program("modex", "all").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn data_that_came_unasked_is_not_used_after_a_fence() {
    in_every_variant(|v| {
        v.srun().program("modex", "rewritten").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_value_that_a_name_announces_is_the_new_one() {
    in_every_variant(|v| {
        v.srun().program("modex", "announced name").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_value_that_an_event_announces_is_the_new_one() {
    in_every_variant(|v| {
        v.srun().program("modex", "announced event").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_absent_key_of_a_remote_rank_is_refused() {
    absent_key_is_refused("remote");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_absent_key_of_an_undefined_rank_is_refused() {
    absent_key_is_refused("undefined");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn an_absent_key_of_the_wildcard_is_refused() {
    absent_key_is_refused("wildcard");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn values_outlive_the_tasks_of_the_last_node() {
    in_every_variant(|v| {
        v.srun().program("modex", "departed 3").run().assert_ok(v.ranks);
    });
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn values_outlive_the_tasks_of_the_first_node() {
    in_every_variant(|v| {
        v.srun().program("modex", "departed 0").run().assert_ok(v.ranks);
    });
}
