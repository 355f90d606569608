//! From a package, or from a fresh clone, to a running MPI job.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use fenceline_cluster_tests::{Builder, Cluster, Suite, repository};

const DEFAULT: &str = "/usr/lib/fenceline/default";

/// Runs a command that must succeed, and returns the last line of its output.
#[track_caller]
fn last_line(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{command:?}\n{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout.lines().last().unwrap_or_default().into()
}

fn with_plugin_dir(deb: &Path, ours: &str) -> Builder {
    let slurms = format!("/usr/lib/{}-linux-gnu/slurm-wlm", env::consts::ARCH);
    Cluster::builder(2).package(deb).slurm_conf(&format!("PluginDir={ours}:{slurms}"))
}

fn slurm_source() -> PathBuf {
    match env::var("SLURM_SOURCE") {
        Ok(source) if !source.is_empty() => repository().join(source),
        _ => last_line(Command::new(repository().join("scripts/slurm-source")).arg(Suite::current().name()))
            .into(),
    }
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn the_deb_goes_from_idle_to_trial_to_default() {
    let deb = PathBuf::from(last_line(
        Command::new(repository().join("packaging/deb")).arg(Suite::current().name()),
    ));

    let idle = Cluster::builder(1).package(&deb).start();
    assert!(!idle.run("srun --mpi=list 2>&1").contains("pmix_rs"));
    let advice = idle.attempt("nobody", "fenceline doctor");
    advice
        .assert_code(1)
        .assert_line(&["set PluginDir=/usr/lib/fenceline:"])
        .assert_line(&[&format!("set PluginDir={DEFAULT}:")]);
    drop(idle);

    let trial = with_plugin_dir(&deb, "/usr/lib/fenceline").start();
    trial
        .attempt("nobody", "srun --mpi=pmix_rs -N2 -n4 fenceline check")
        .assert_code(0)
        .assert_line(&["Plugin: Fenceline"]);
    assert!(!trial.attempt("nobody", "srun --mpi=pmix env").stdout.contains("FENCELINE_VERSION"));
    trial.attempt("nobody", "fenceline doctor").assert_code(0).assert_line(&["warning --mpi=pmix "]);
    drop(trial);

    let cluster = with_plugin_dir(&deb, DEFAULT).start();
    cluster.srun("-N2 -n4").program("mpi_exchange", "").run().assert_ok(4);
    cluster
        .attempt("nobody", "dpkg --listfiles fenceline")
        .assert_line(&["/usr/share/man/man1/fenceline-doctor.1.gz"]);

    // doctor notices a plugin that was built for another Slurm, and one command rebuilds it.
    let source = cluster.work().join("slurm source");
    last_line(Command::new("cp").arg("-r").arg(slurm_source()).arg(&source));
    let rebuild =
        |version| cluster.on("head", &format!("fenceline-rebuild-glue '{}' {version}", source.display()));
    let version = cluster.run("srun -V | cut -d' ' -f2");
    rebuild(format!("{}.99", version.rsplit_once('.').unwrap().0));
    let stale = cluster.attempt("nobody", "fenceline doctor");
    stale
        .assert_code(1)
        .assert_line(&["FAULT plugin", &format!(".99, not {}", version.trim())])
        .assert_line(&["fenceline-rebuild-glue"]);
    rebuild(version);
    cluster.attempt("nobody", "fenceline doctor").assert_code(0);
    cluster.srun("-N2 -n4").program("mpi_exchange", "").run().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn a_fresh_clone_builds_a_deb_that_runs_mpi() {
    let clone = env::temp_dir().join(format!("fenceline-clone-{}", std::process::id()));
    let url = format!("file://{}", repository().display());
    last_line(Command::new("git").args(["clone", "--quiet", "--depth=1", &url]).arg(&clone));

    // A copy of cargo's target directory saves building the dependencies. If the two shared one, cargo would
    // later take the clone's build for the checkout's.
    let cache = repository().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    fs::create_dir(clone.join("target")).unwrap();
    last_line(Command::new("cp").arg("-a").arg(cache.join("release")).arg(clone.join("target")));

    let mut make = Command::new("make");
    make.current_dir(&clone).env_remove("CARGO_TARGET_DIR").env_remove("MAKEFLAGS");
    make.args(["--no-print-directory", "deb"])
        .env("SUITE", Suite::current().name())
        .env("SLURM_SOURCE", slurm_source());
    let cluster = with_plugin_dir(last_line(&mut make).as_ref(), DEFAULT).start();
    fs::remove_dir_all(clone).unwrap();
    cluster.srun("-N2 -n4").program("mpi_exchange", "").run().assert_ok(4);
}

#[test]
#[cfg_attr(not(cluster), ignore = "needs root and Slurm: run make test")]
fn rpmbuild_makes_an_rpm_that_runs_mpi() {
    let top = env::temp_dir().join(format!("fenceline-rpm-{}", std::process::id()));
    fs::create_dir_all(top.join("SOURCES")).unwrap();
    let name = concat!("fenceline-", env!("CARGO_PKG_VERSION"));
    let mut archive = Command::new("git");
    archive.current_dir(repository()).args(["archive", &format!("--prefix={name}/"), "HEAD", "-o"]);
    last_line(archive.arg(top.join(format!("SOURCES/{name}.tar.gz"))));

    let source = slurm_source();
    let version =
        last_line(Command::new("awk").arg(r#"$1 == "Version:" { print $2 }"#).arg(source.join("META")));
    let mut build = Command::new("rpmbuild");
    // The spec's build requirements have Red Hat's names, and this host's packages are Debian's.
    build.args(["-bb", "--nodeps"]).arg(repository().join("packaging/fenceline.spec"));
    for definition in [
        format!("_topdir {}", top.display()),
        format!("_dbpath {}/database", top.display()),
        "_rpmfilename fenceline.rpm".into(),
        format!("slurm_source {}", source.display()),
        format!("slurm_version {version}"),
    ] {
        build.args(["--define", &definition]);
    }
    // The glue is compiled, and the Rust programs are those of `make plugin`. The fresh clone's test compiles them.
    let cache = repository().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()));
    last_line(build.env("CARGO", "true").env("CARGO_TARGET_DIR", cache).env_remove("MAKEFLAGS"));

    let (package, root) = (top.join("RPMS/fenceline.rpm"), top.join("root"));
    let rpm = |arguments: &[&str]| last_line(Command::new("rpm").arg("--root").arg(&root).args(arguments));
    rpm(&["--install", "--nodeps", package.to_str().unwrap()]);
    let query = |format| rpm(&["--query", "--queryformat", format, "fenceline"]);
    let (requires, provides) = (query("[%{REQUIRENEVRS},]"), query("[%{PROVIDENEVRS},]"));
    assert!(requires.contains(&format!("slurm = {version},")), "{requires}");
    // The package must neither offer its private library nor ask another package for it.
    assert!(!provides.contains(".so") && !requires.contains("fenceline"), "{provides}\n{requires}");

    let plugin = fs::canonicalize(root.join("usr/bin/fenceline")).unwrap().parent().unwrap().to_owned();
    assert!(plugin.starts_with(&root) && plugin.join("default/mpi_pmix.so").exists(), "{plugin:?}");
    let cluster = Cluster::builder(2).plugin(&plugin).start();
    rpm(&["--erase", "fenceline"]);
    assert!(!plugin.exists(), "the package leaves {plugin:?} behind");
    fs::remove_dir_all(top).unwrap();
    cluster.srun("--mpi=pmix_rs -N2 -n4").program("mpi_exchange", "").run().assert_ok(4);
}
