//! The library stands in for one of libpmix's functions. A program that links libpmix would export that
//! too, and so use it with every version.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/no-exports.map");
    println!("cargo::rerun-if-changed={script}");
    println!("cargo::rustc-link-arg-bin=fenceline-rank=-Wl,--version-script={script}");
}
