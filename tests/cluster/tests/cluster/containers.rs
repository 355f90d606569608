//! Ranks that see another system than slurmstepd does.

use fenceline_cluster_tests::{Cluster, Libpmix};

/// Runs a PMIx and an MPI program behind `wrapper`, a script that ends by executing its arguments.
fn works_behind(cluster: &Cluster, wrapper: &str) {
    let wrapper = cluster.write("wrapper", &format!("#!/bin/sh\nset -e\n{wrapper}\n"));
    cluster.srun("-N2 -n4").arg(&wrapper).program("fence", "data 1024").run().assert_ok(4);
    // Open MPI's ranks cannot read each other's memory across user namespaces, whoever launches them.
    cluster.srun("-N2 -n2").arg(&wrapper).program("mpi_exchange", "").run().assert_ok(2);
}

fn hiding(directories: &str) -> String {
    format!(
        r#"exec unshare -rm sh -ec 'for d in {directories}; do mount -t tmpfs none $d; done; exec "$@"' - "$@""#
    )
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_works_in_a_user_namespace() {
    works_behind(&Cluster::start(2), r#"exec unshare -r "$@""#);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_works_without_the_spool_directory_tmp_and_munge() {
    let cluster = Cluster::builder(2).munge_at_default_path().start();
    let spools = format!("{} {}", cluster.spool("n0").display(), cluster.spool("n1").display());
    for hidden in [&spools, "/tmp", "/run/munge", &format!("{spools} /tmp /run/munge")] {
        works_behind(&cluster, &hiding(hidden));
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_rank_works_with_another_libpmix() {
    let cluster = Cluster::builder(2).munge_at_default_path().start();
    let library = cluster.libpmix(Libpmix::Conda("6.1.0"));
    for enter in ["env", "unshare -r env"] {
        for (program, arguments) in [("fence", "data 65536"), ("modex", "all")] {
            let job = cluster.srun(&format!("-N2 -n4 {enter} LD_PRELOAD={library}"));
            job.program(program, arguments).run().assert_ok(4);
        }
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn enroots_hook_finds_what_it_reads() {
    let cluster = Cluster::start(1);
    let check = format!(
        r#"#!/bin/sh -e
        step=$SLURM_JOB_ID.$SLURM_STEP_ID
        test -d {}/pmix.$step -a -d /tmp/spmix_appdir_$(id -u)_$step
        case $SLURM_MPI_TYPE in pmix*) ;; *) exit 1 ;; esac
        PMIX_MCA_psec=${{PMIX_SECURITY_MODE:?}} PMIX_MCA_gds=${{PMIX_GDS_MODULE:?}} exec "$@"
        "#,
        cluster.spool("n0").display()
    );
    cluster.srun("-n2").arg(&cluster.write("hook", &check)).program("fence", "data 1").run().assert_ok(2);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_process_that_does_not_know_the_namespace_is_not_admitted() {
    let cluster = Cluster::start(1);
    let guess = r#"#!/bin/sh
        PMIX_NAMESPACE=slurm.pmix.$SLURM_JOB_ID.$SLURM_STEP_ID "$@" >/dev/null 2>&1 && exit 9
        exec "$@""#;
    cluster.srun("-n1").arg(&cluster.write("guess", guess)).program("fence", "data 1").run().assert_ok(1);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn intel_mpi_runs_on_two_nodes() {
    let cluster = Cluster::start(2);
    let intel = cluster.extra("intel-mpi") + "/local";
    let (source, program) =
        (cluster.program("mpi_exchange.c"), cluster.work().join("intel").display().to_string());
    cluster.run(&format!(
        "gcc -o {program} {source} -I{intel}/include {intel}/lib/libmpi.so.12 -Wl,-rpath,{intel}/lib"
    ));
    let libpmix = cluster.run("echo $(pkg-config --variable=libdir pmix)/libpmix.so.2");
    let job = || {
        let job = cluster.srun("-N2 -n4").env("FI_PROVIDER", "tcp").arg(&program);
        job.env("LD_LIBRARY_PATH", &format!("{intel}/lib:{intel}/lib/libfabric"))
            .env("FI_PROVIDER_PATH", &format!("{intel}/lib/libfabric"))
    };
    job().run().assert_ok(4);
    job().env("I_MPI_PMI", "pmix").env("I_MPI_PMI_LIBRARY", libpmix.trim()).run().assert_ok(4);
    job().env("I_MPI_PMI", "pmix").run().assert_ok(4);
}
