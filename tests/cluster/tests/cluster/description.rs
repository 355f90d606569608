//! What PMIx says about the job is where Slurm really put the ranks.

use std::collections::BTreeSet;
use std::iter::repeat_n;

use fenceline_cluster_tests::{Cluster, Job, Suite};

use crate::variant::list;
use crate::view::View;

/// `placement` gives the number in the name of each rank's host.
#[track_caller]
fn assert_described(job: Job, placement: &[usize]) {
    let views = View::all(&job.program("describe", "").run(), placement.len());
    for (view, host) in views.iter().zip(placement) {
        view.expect("slurm_host", format!("n{host}"));
        view.expect("slurm_rank", view.get("rank"));
        view.expect("node", view.get("slurm_node"));
    }
    assert_layout(&views);
}

/// Asserts that what PMIx tells each rank about the layout agrees with the hosts that the ranks really run on.
pub fn assert_layout(views: &[View]) {
    let hosts: Vec<_> = views.iter().map(|view| view.get("slurm_host")).collect();
    let distinct = BTreeSet::from_iter(hosts.iter().copied());
    let node_ids: Vec<_> = views.iter().map(|view| view.number("node")).collect();
    assert_eq!(BTreeSet::from_iter(node_ids.clone()), (0..distinct.len()).collect());

    for (rank, view) in views.iter().enumerate() {
        let peers: Vec<_> = (0..views.len()).filter(|&peer| hosts[peer] == hosts[rank]).collect();
        let local_rank = peers.binary_search(&rank).unwrap();
        // The universe is the allocation, which the spawn tests check.
        assert!(view.number("universe") >= views.len());
        for name in ["job_size", "max_procs"] {
            view.expect(name, views.len());
        }
        for name in ["local_peers", "local_procs", "resolved_peers"] {
            view.expect(name, list(peers.clone()));
        }
        view.expect("namespace", views[0].get("namespace"));
        view.expect("global_rank", rank);
        view.expect("local_rank", local_rank);
        view.expect("node_rank", local_rank);
        view.expect("local_size", peers.len());
        view.expect("local_leader", peers[0]);
        view.expect("node", node_ids[peers[0]]);
        view.expect("nodes", distinct.len());
        view.expect("host", hosts[rank]);
        view.expect("hosts", hosts.join(","));
        assert_eq!(BTreeSet::from_iter(view.get("resolved_nodes").split(',')), distinct);
        assert_eq!(expand(view.get("anl_map"), views.len()), node_ids, "{view:#?}");
    }
}

/// The node of each rank, from a map of (first node, nodes, ranks a node) blocks that repeats.
fn expand(anl_map: &str, ranks: usize) -> Vec<usize> {
    let blocks = anl_map.strip_prefix("(vector,").expect("a PMIX_ANL_MAP");
    let numbers: Vec<usize> = (blocks.split(['(', ')', ',']))
        .filter(|word| !word.is_empty())
        .map(|word| word.parse().unwrap())
        .collect();
    let once = numbers
        .chunks(3)
        .flat_map(|block| (block[0]..block[0] + block[1]).flat_map(move |node| repeat_n(node, block[2])));
    once.cycle().take(ranks).collect()
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn block_placement() {
    let cluster = Cluster::start(4);
    assert_described(cluster.srun("-N4 -n8 --ntasks-per-node=2 -m block"), &[0, 0, 1, 1, 2, 2, 3, 3]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn cyclic_placement() {
    let cluster = Cluster::start(4);
    assert_described(cluster.srun("-N4 -n8 --ntasks-per-node=2 -m cyclic"), &[0, 1, 2, 3, 0, 1, 2, 3]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn plane_placement() {
    let cluster = Cluster::start(3);
    assert_described(
        cluster.srun("-N3 -n12 --ntasks-per-node=4 -m plane=2"),
        &[0, 0, 1, 1, 2, 2, 0, 0, 1, 1, 2, 2],
    );
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn arbitrary_placement() {
    let cluster = Cluster::start(4);
    let hostfile = cluster.write("hostfile", "n2\nn0\nn2\nn3\nn0\nn2\n");
    let job = cluster.srun("-n6 -m arbitrary").env("SLURM_HOSTFILE", &hostfile);
    assert_described(job, &[2, 0, 2, 3, 0, 2]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn uneven_counts() {
    let cluster = Cluster::builder(3).cpus(3).start();
    assert_described(cluster.srun("-N3 -n7 -m block"), &[0, 0, 0, 1, 1, 1, 2]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_step_on_part_of_its_allocation() {
    let cluster = Cluster::start(4);
    assert_described(cluster.srun("-N2 -n2 -w n1,n3").within("-N4"), &[1, 3]);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn ranks_get_a_scratch_directory_of_their_own() {
    let cluster = Cluster::start(2);
    let outcome = cluster.srun("-N2 -n2").user("alice").program("describe", "").run();
    for view in View::all(&outcome, 2) {
        let nsdir = view.get("nsdir");
        assert_eq!(nsdir.trim_end_matches('/'), "/tmp/spmix_appdir_64101_1.0");
        assert!(nsdir.starts_with(view.get("tmpdir")), "{view:#?}");
        assert!(view.get("namespace").starts_with("slurm.pmix.1.0"), "{view:#?}");
        view.expect("nsdir_usable", "yes");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_universe_has_no_cpus_that_nobody_asked_for() {
    let cluster = Cluster::builder(2)
        .cpus(4)
        .node_options("Sockets=1 CoresPerSocket=2 ThreadsPerCore=2")
        .slurm_conf("SelectTypeParameters=CR_Core")
        .start();
    for (job, universe) in [
        (cluster.srun("-N2 -n2"), 2),
        (cluster.srun("-N2 -n2 -c2"), 4),
        (cluster.srun("-N2 -n2 --exclusive"), 8),
        (cluster.srun("-N2 -n2").within("-N2 -n2"), 4),
    ] {
        View::all(&job.program("describe", "").run(), 2)[0].expect("universe", universe);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_keys_that_the_standard_requires_of_a_host_are_there() {
    let cluster = Cluster::start(2);
    let program = cluster.program("describe");
    let conf = cluster.write("two.conf", &format!("0 {program} one\n1-2 {program} two\n"));
    let views = View::all(&cluster.srun("-N2 -n3 -m block --multi-prog").arg(&conf).run(), 3);
    let (nodes, apps) = ([0, 0, 1], [("one", 1), ("two", 2), ("two", 2)]);
    // A client of libpmix 4.2.2 cannot read the id of a session or of another node.
    let reads_ids = Suite::current() != Suite::Bookworm;
    for (rank, view) in views.iter().enumerate() {
        view.expect("session", if reads_ids { "1" } else { "?" });
        view.expect("job_id", view.get("slurm_step"));
        view.expect("job_namespace", view.get("namespace"));
        view.expect("server_namespace", "fenceline-1-0");
        view.expect("server_rank", nodes[rank]);

        view.expect("app_max_procs", apps[rank].1);
        view.expect("app_argv", format!("{program} {}", apps[rank].0));
        view.expect("app_directory", cluster.work().display());

        view.expect("aliases", view.get("slurm_host"));
        view.expect("node_size", view.get("local_size"));
        let next = &views[(rank + 1) % 3];
        let is_local = next.get("node") == view.get("node");
        view.expect("next_node", if reads_ids || is_local { next.get("node") } else { "?" });
        for name in ["node_size", "local_size", "local_leader", "local_rank"] {
            view.expect(&format!("next_{name}"), next.get(name));
        }
        view.expect("next_spawned", false);
        view.expect("next_reincarnation", 0);
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_node_is_oversubscribed_only_with_more_ranks_than_cpus() {
    let cluster = Cluster::builder(1).cpus(2).slurm_conf("TaskPlugin=task/affinity").start();
    for (cpus, oversubscribed) in [("0,1", "?"), ("0,0", "true")] {
        let job = cluster.srun(&format!("-n2 --cpu-bind=map_cpu:{cpus}")).program("describe", "");
        for view in View::all(&job.run(), 2) {
            view.expect("oversubscribed", oversubscribed);
        }
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn every_directory_that_is_named_exists() {
    let cluster = Cluster::start(2);
    for view in View::all(&cluster.srun("-N2 -n4").program("describe", "").run(), 4) {
        view.expect("tmpdir_usable", "yes");
        view.expect("nsdir_usable", "yes");
        view.expect("procdir_usable", "unnamed");
    }
}

/// Open MPI keeps the shared file pointer in the scratch directory. Version 5 makes that directory only if it is
/// given no `PMIX_PROCDIR`.
#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn open_mpi_shares_a_file_pointer_where_a_container_hides_the_scratch_directory() {
    let cluster = Cluster::start(1);
    let hide = r#"mount -t tmpfs none /tmp && exec "$0" shared-file"#;
    let job = cluster.srun("-n1 unshare -rm sh -c").arg(hide).program("mpi_shared_file", "");
    job.env("OMPI_MCA_sharedfp", "sm").run().assert_ok(1);
}
