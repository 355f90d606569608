//! Generates Rust's view of our own C header.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    bindgen::Builder::default()
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate_comments(false)
        .derive_default(true)
        .prepend_enum_name(false)
        .header("include/fenceline.h")
        .allowlist_item("(fenceline|FENCELINE)_.*")
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("fenceline.rs"))?;
    Ok(())
}
