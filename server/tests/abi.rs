//! Drives the library through `include/fenceline.h`, from a C host that needs neither Slurm nor root.

use std::{env, fs, os::unix::fs::symlink, path::Path, process::Command};

const COMPILE: &str = r#"gcc -Wall -Werror -D_GNU_SOURCE -Iinclude -Itests/programs -o "$0/$1" "tests/abi/$1.c" \
    -Wl,--as-needed $(pkg-config --cflags --libs pmix)"#;

#[track_caller]
fn output(command: &mut Command) -> String {
    let result = command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&result.stdout), String::from_utf8_lossy(&result.stderr));
    assert!(result.status.success() && stderr.is_empty(), "{command:?}: {}\n{stdout}{stderr}", result.status);
    stdout.into_owned()
}

#[test]
fn a_client_reads_a_step_of_100_000_ranks() {
    // Short, because it holds sockets.
    let directory = Path::new("/tmp").join(format!("fenceline-abi-{}", std::process::id()));
    fs::create_dir(&directory).unwrap();
    for program in ["large_step", "reader"] {
        output(Command::new("sh").args(["-c", COMPILE]).arg(&directory).arg(program));
    }
    let library = directory.join("libfenceline.so");
    symlink(env::current_exe().unwrap().with_file_name("libfenceline.so"), &library).unwrap();
    symlink(env!("CARGO_BIN_EXE_fenceline-server"), directory.join("fenceline-server")).unwrap();
    symlink(env!("CARGO_BIN_EXE_fenceline-topology"), directory.join("fenceline-topology")).unwrap();
    let arguments = [directory.join("large_step"), library, directory.clone(), directory.join("reader")];
    let printed = output(Command::new("timeout").arg("120").args(arguments));
    fs::remove_dir_all(directory).unwrap();
    assert!(printed.contains("rank 99999 ok"), "{printed}");
}
