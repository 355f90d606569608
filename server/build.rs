//! Generates Rust's view of libpmix's server API.

use std::{env, error::Error, path::PathBuf};

/// libpmix is opened at run time, so only functions that every supported version exports are named.
const PMIX_FUNCTIONS: &str = "PMIx_(Get_version|Error_string|Store_internal|Register_event_handler|Notify_event\
    |Data_(pack|unpack)|Value_destruct|Parse_cpuset_string\
    |server_(init|register_(nspace|client|resources)|deregister_(nspace|client)|setup_fork|dmodex_request\
    |generate_locality_string|define_process_set))";
const HWLOC_FUNCTIONS: &str = "hwloc_(bitmap_free|shmem_topology_(get_length|write)\
    |topology_(init|destroy|load|allow|set_flags|set_components|set_io_types_filter|set_xmlbuffer|export_xmlbuffer))";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let pmix = pkg_config::Config::new().cargo_metadata(false).atleast_version("4.2").probe("pmix");
    let pmix =
        pmix.map_err(|error| format!("libpmix's headers are needed (Debian: libpmix-dev): {error}"))?;
    let directory = pkg_config::get_variable("pmix", "libdir")?;
    println!("cargo::rustc-env=BUILT_AGAINST={directory}/libpmix.so.2");
    bindgen::Builder::default()
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate_comments(false)
        .derive_default(true)
        .prepend_enum_name(false)
        .header_contents("libraries.h", "#include <pmix.h>\n#include <pmix_server.h>\n#include <hwloc/shmem.h>\n")
        .clang_args(pmix.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_function(PMIX_FUNCTIONS)
        .allowlist_function(HWLOC_FUNCTIONS)
        .allowlist_type(
            "pmix_(server_module|pdata|app|query|proc_info|envar)_t|hwloc_(topology_flags|topology_components_flag|allow_flags)_e",
        )
        .allowlist_var("PMIX_.*")
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
        .generate_cstr(true)
        .layout_tests(false)
        .wrap_unsafe_ops(true)
        .dynamic_library_name("Library")
        .dynamic_link_require_all(true)
        .generate()?
        .write_to_file(out.join("pmix.rs"))?;
    Ok(())
}
