//! Follows the order of restarts in `docs/install.md`, while jobs run.
//!
//! Jobs under Slurm's own plugin are plain PMIx programs: there, Open MPI 5.0.7 can crash in `MPI_Init` under load.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use fenceline_cluster_tests::{Cluster, Suite, repository, wait_for};

const NODES: [&str; 2] = ["n0", "n1"];
const HOSTS: [&str; 3] = ["head", "n0", "n1"];
/// Each host has a `/run` of its own, and so an installation of its own.
const PREFIX: &str = "/run/site";
const TRIAL: &str = "/run/site/lib/fenceline:";
const DEFAULT: &str = "/run/site/lib/fenceline/default:";

struct Site {
    cluster: Cluster,
    slurms_plugins: String,
}

impl Site {
    /// The cluster starts with Slurm's own plugins alone.
    fn start() -> Self {
        let slurms_plugins = format!("/usr/lib/{}-linux-gnu/slurm-wlm", env::consts::ARCH);
        let builder = Cluster::builder(NODES.len()).slurm_conf(&format!("PluginDir={slurms_plugins}"));
        let cluster = builder.slurm_conf("DefMemPerCPU=10").start();
        Self { cluster, slurms_plugins }
    }

    /// The hosts may not see a source tree, so they get a copy of what `make install` reads from it.
    fn offer(&self, release: &str, tree: &Path) {
        let copy = self.cluster.work().join(release);
        fs::create_dir(&copy).unwrap();
        let built = format!("target/plugin/{}", Suite::current().name());
        let mut cp = Command::new("cp");
        cp.current_dir(tree).args(["-r", "packaging", "slurm-glue", "include", "docs", &built]);
        assert!(cp.arg(copy).status().unwrap().success());
    }

    fn install(&self, host: &str, release: &str) {
        let built = Suite::current().name();
        self.cluster.on(host, &format!("PREFIX={PREFIX} {release}/packaging/install {release}/{built}"));
    }

    fn set_plugin_dir(&self, ours: &str) {
        let line = format!("PluginDir={ours}{}", self.slurms_plugins);
        self.cluster.on("head", &format!("sed -i 's|^PluginDir=.*|{line}|' $SLURM_CONF"));
    }

    fn restart(&self, host: &str) {
        // If the news of a step's end misses the controller, Slurm repeats it only after a long pause.
        let ending = "squeue -h -t completing -o %i; squeue -hs -o %i | grep -Ev '[.](0|batch)$' || true";
        wait_for(|| match self.cluster.run(ending).trim() {
            "" => Ok(()),
            left => Err(format!("{left} has not ended")),
        });
        self.cluster.restart(host);
    }

    /// A new job on both nodes must succeed, under the expected plugin.
    #[track_caller]
    fn assert_serves(&self, mpi: &str, is_fenceline: bool) {
        let program = if is_fenceline {
            self.cluster.program("mpi_exchange")
        } else {
            self.cluster.program("fence") + " data 1024"
        };
        let task = format!("echo version=${{FENCELINE_VERSION:-none}}; exec {program}");
        let outcome =
            self.cluster.attempt("nobody", &format!("timeout 60 srun --mpi={mpi} -N2 -n2 sh -c '{task}'"));
        outcome.assert_code(0).assert_ranks_ok(0..2);
        assert_eq!(!outcome.stdout.contains("version=none"), is_fenceline, "{outcome}");
    }

    /// Starts a batch job whose step, under `--mpi=pmix`, runs until it is told to end.
    fn start_resident(&self, name: &'static str, is_fenceline: bool) -> Resident<'_> {
        let program = if is_fenceline {
            format!("{} resident {name}", self.cluster.program("mpi_spawn.py"))
        } else {
            format!("env LATECOMERS=2 {} {name}.end", self.cluster.program("paced"))
        };
        let script = format!(
            "#!/bin/sh\nOMPI_MCA_mpi_yield_when_idle=1 timeout 900 srun --mpi=pmix -N2 -n2 --ntasks-per-node=1 \
             {program}\necho \"srun exited with $?\"\n"
        );
        let script = self.cluster.write(name, &script);
        self.cluster.run(&format!("sbatch -Q -N2 --ntasks-per-node=3 -o {name}.out {script}"));
        let resident = Resident { cluster: &self.cluster, name };
        resident.wait_until("start", || resident.output().matches(" waits").count() == 2);
        resident
    }
}

struct Resident<'a> {
    cluster: &'a Cluster,
    name: &'static str,
}

impl Resident<'_> {
    fn output(&self) -> String {
        fs::read_to_string(self.cluster.work().join(format!("{}.out", self.name))).unwrap_or_default()
    }

    #[track_caller]
    fn wait_until(&self, what: &str, is_done: impl Fn() -> bool) {
        let complaint = || format!("the job {} did not {what}:\n{}", self.name, self.output());
        wait_for(|| if is_done() { Ok(()) } else { Err(complaint()) });
    }

    /// The step spawns a child on each node, and talks to them.
    #[track_caller]
    fn assert_spawns(&self) {
        let order = self.cluster.work().join(format!("{}.spawn", self.name));
        self.cluster.run(&format!("touch {}", order.display()));
        self.wait_until("spawn", || !order.exists());
    }

    #[track_caller]
    fn assert_ends_well(self) {
        self.cluster.run(&format!("touch {}.end", self.name));
        self.wait_until("end", || self.cluster.run(&format!("squeue -h -n {}", self.name)).is_empty());
        let output = self.output();
        assert!(output.contains("srun exited with 0") && !output.contains("fenceline: "), "{output}");
        assert!(output.contains("rank 0 ok") && output.contains("rank 1 ok"), "{output}");
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_site_switches_on_upgrades_and_goes_back_while_jobs_run() {
    let site = Site::start();
    let cluster = &site.cluster;
    // `EARLIER_TREE` may name another release's source, in which `make plugin` has run, to upgrade from that.
    site.offer("earlier", &env::var_os("EARLIER_TREE").map_or(repository().into(), PathBuf::from));
    site.offer("later", repository());

    // Switch on. Until every daemon has restarted, `pmix` still means Slurm's own plugin.
    let under_slurms = site.start_resident("before", false);
    for host in HOSTS {
        site.install(host, "earlier");
    }
    site.set_plugin_dir(TRIAL);
    for host in HOSTS {
        site.assert_serves("pmix", false);
        site.restart(host);
    }
    site.assert_serves("pmix_rs", true);
    site.set_plugin_dir(DEFAULT);
    for host in HOSTS {
        site.assert_serves("pmix", true);
        site.restart(host);
    }
    under_slurms.assert_ends_well();

    // Upgrade, host by host. A drained node's jobs run on, and still start steps.
    let under_earlier = site.start_resident("during", true);
    for host in ["n0", "n1", "head"] {
        let set_state = |state| {
            if NODES.contains(&host) {
                cluster.on("head", &format!("scontrol update NodeName={host} State={state}"));
            }
        };
        set_state("DRAIN Reason=upgrade");
        site.install(host, "later");
        under_earlier.assert_spawns();
        site.restart(host);
        set_state("RESUME");
        site.assert_serves("pmix", true);
    }
    under_earlier.assert_ends_well();

    // Go back. New steps get Slurm's own plugin at once, while a running one keeps Fenceline, also for its children.
    let under_later = site.start_resident("upgraded", true);
    site.set_plugin_dir(TRIAL);
    // Slurm 22.05's slurmstepd reads the new file, and takes the name that slurmd knows us by for Slurm's plugin.
    if Suite::current() > Suite::Bookworm {
        under_later.assert_spawns();
    }
    for host in HOSTS {
        site.assert_serves("pmix", false);
        site.restart(host);
    }
    under_later.assert_spawns();
    let under_slurms = site.start_resident("after", false);
    under_later.assert_ends_well();
    // Keys that only Fenceline knows may stay in mpi.conf.
    cluster.on("head", "echo PMIxSpawn=yes >$(dirname $SLURM_CONF)/mpi.conf");
    site.set_plugin_dir("");
    for host in HOSTS {
        site.restart(host);
        site.assert_serves("pmix", false);
    }
    for host in HOSTS {
        cluster.on(host, &format!("rm -r {PREFIX}"));
    }
    site.assert_serves("pmix", false);
    under_slurms.assert_ends_well();
    assert_eq!(cluster.run("sinfo -h -R"), "", "a node is down or drained");
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn no_file_is_missing_or_short_while_it_is_replaced() {
    let prefix = env::temp_dir().join(format!("fenceline-prefix-{}", std::process::id()));
    let mut install = Command::new(repository().join("packaging/install"));
    install.arg(Suite::current().plugin()).env("PREFIX", &prefix).env_remove("DESTDIR").env_remove("LIBDIR");
    install.stderr(Stdio::null());
    assert!(install.status().unwrap().success());
    let sizes = || {
        ["mpi_pmix_rs.so", "libfenceline.so", "fenceline-server"]
            .map(|name| fs::metadata(prefix.join("lib/fenceline").join(name)).map(|file| file.len()).ok())
    };
    let whole = sizes();
    assert!(whole.iter().all(Option::is_some));
    for _ in 0..3 {
        let mut again = install.spawn().unwrap();
        while again.try_wait().unwrap().is_none() {
            assert_eq!(sizes(), whole);
        }
        assert!(again.wait().unwrap().success());
    }
    fs::remove_dir_all(prefix).unwrap();
}
