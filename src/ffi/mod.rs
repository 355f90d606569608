//! The C entry points of `include/fenceline.h`.

mod convert;
mod host;
mod launcher;
mod program;
mod step;
mod variables;

/// The C ABI, from its header.
#[allow(non_camel_case_types, non_upper_case_globals, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod abi {
    include!(concat!(env!("OUT_DIR"), "/fenceline.rs"));
}

/// This compiles only if each entry point has the type that the header declares.
const _: () = {
    let _ = [abi::fenceline_abi, fenceline_abi];
    let _ = [abi::fenceline_launcher_start, launcher::fenceline_launcher_start];
    let _ = [abi::fenceline_launcher_finish, launcher::fenceline_launcher_finish];
    let _ = [abi::fenceline_step_start, step::fenceline_step_start];
    let _ = [abi::fenceline_task_start, step::fenceline_task_start];
    let _ = [abi::fenceline_step_finish, step::fenceline_step_finish];
};

#[unsafe(no_mangle)]
unsafe extern "C" fn fenceline_abi() -> u32 {
    abi::FENCELINE_ABI
}
