//! Follows a thread's stack outwards, by the unwind tables that compilers leave in every program.

use super::elf::{Elf, Files, Mapping};
use super::tracee::Registers;
use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};
use nix::unistd::Pid;
use object::Object;
use std::{collections::HashSet, fs::File, os::unix::fs::FileExt};

/// Recursion is folded later, so this is far more than is shown.
const MOST_FRAMES: usize = 4096;
/// The outermost frame of a main thread is this close to the program's entry point.
const ENTRY_BYTES: u64 = 128;

pub struct Address {
    pub file_name: String,
    /// With the address as the file has it.
    pub in_file: Option<(&'static Elf, u64)>,
}

pub struct Trace {
    /// The innermost first.
    pub addresses: Vec<Address>,
    pub is_whole: bool,
}

/// `None` if the process's memory cannot be read.
pub fn unwind(process: Pid, Registers { pc, mut rest }: Registers, files: &mut Files) -> Option<Trace> {
    let (mappings, memory) = (Mapping::all_of(process)?, File::open(format!("/proc/{process}/mem")).ok()?);
    let mut read_word = |address| {
        let mut bytes = [0; 8];
        memory.read_exact_at(&mut bytes, address).map(|()| u64::from_ne_bytes(bytes)).map_err(drop)
    };
    let mut unwinder = UnwinderNative::<&[u8], MayAllocateDuringUnwind>::new();
    let (mut cache, mut added) = (CacheNative::new(), HashSet::new());
    let mut trace = Trace { addresses: Vec::new(), is_whole: false };
    let mut next = Some(FrameAddress::InstructionPointer(pc));
    while let Some(frame) = next.filter(|_| trace.addresses.len() < MOST_FRAMES) {
        let address = frame.address_for_lookup();
        let Some(mapping) = mappings.iter().find(|mapping| mapping.range.contains(&address)) else { break };
        let located =
            files.of(process, &memory, mapping).and_then(|elf| Some((elf, elf.bias(mapping, address)?)));
        if let Some((elf, bias)) = located.filter(|_| added.insert(mapping.range.start)) {
            unwinder.add_module(Module::new(
                mapping.name(),
                mapping.range.clone(),
                bias,
                elf.unwind_sections(),
            ));
        }
        let in_file = located.map(|(elf, bias)| (elf, address.wrapping_sub(bias)));
        trace.addresses.push(Address { file_name: mapping.name(), in_file });
        trace.is_whole =
            in_file.is_some_and(|(elf, address)| address.wrapping_sub(elf.object.entry()) < ENTRY_BYTES);
        let caller = unwinder.unwind_frame(frame, &mut rest, &mut cache, &mut read_word);
        next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
    }
    Some(trace).filter(|trace| !trace.addresses.is_empty())
}
