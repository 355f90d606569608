//! Turns a stack's addresses into functions and source lines, from `main` down to the call into MPI.

use super::elf::Elf;
use super::unwind::Address;
use crate::process::RANK_LIBRARIES;
use addr2line::{Loader, Location, demangle_auto};
use fenceline_common::{stacks::Frame, step::limits::STACK_FRAMES};
use object::{Object, ObjectSymbol, SymbolKind};
use std::{
    collections::HashMap, ffi::OsStr, ops::Range, os::unix::ffi::OsStrExt, path::Path, ptr, time::Instant,
};

/// For programs that have MPI linked in.
const MPI_FUNCTIONS: [&str; 3] = ["MPI_", "PMPI_", "PMIx_"];
const C_LIBRARY: [&str; 4] = ["libc.so", "libc-2.", "libpthread", "[vdso]"];

pub struct Symbols {
    tables: HashMap<*const Elf, Table>,
    deadline: Instant,
}

struct Table {
    /// By their starts. Of several names for one function, the plainest is kept.
    functions: Vec<(Range<u64>, &'static str)>,
    /// The file that has the debug information, until that is read.
    unread: Option<&'static Path>,
    lines: Option<Loader>,
}

impl Symbols {
    pub fn new(deadline: Instant) -> Self {
        Self { tables: HashMap::new(), deadline }
    }

    /// `addresses` has the innermost first, and the result the outermost.
    ///
    /// Ranks that wait in one MPI call are at ever different places inside it, so its frames are left out. So are
    /// those inside a last call of the C library.
    pub fn frames(&mut self, addresses: &[Address]) -> Vec<Frame> {
        let in_libc = addresses.iter().take_while(|address| is_in(address, &C_LIBRARY)).count();
        let addresses = &addresses[in_libc.saturating_sub(1)..];
        let named =
            Vec::from_iter(addresses.iter().rev().map(|address| (address, self.function_at(address))));
        let main = named.iter().position(|(_, name)| name.as_deref() == Some("main"));
        let mut frames = Vec::new();
        for (address, name) in named.into_iter().skip(main.unwrap_or(0)) {
            let is_last = (is_in(address, &RANK_LIBRARIES) && address.file_name.contains(".so"))
                || name
                    .as_ref()
                    .is_some_and(|name| MPI_FUNCTIONS.iter().any(|start| name.starts_with(start)))
                || (in_libc > 0 && ptr::eq(address, &addresses[0]));
            let function = name.unwrap_or_else(|| format!("[{}]", address.file_name));
            if is_last {
                frames.push(Frame { function, source: None });
                break;
            }
            frames.extend(self.with_inlined(address, function));
        }
        frames.dedup();
        if frames.len() > STACK_FRAMES {
            let left_out = STACK_FRAMES / 2..frames.len() - STACK_FRAMES / 2 + 1;
            frames.splice(left_out, [Frame { function: "...".into(), source: None }]);
        }
        frames
    }

    fn table(&mut self, elf: &'static Elf) -> &mut Table {
        self.tables.entry(ptr::from_ref(elf)).or_insert_with(|| Table::new(elf))
    }

    fn function_at(&mut self, address: &Address) -> Option<String> {
        let (elf, address) = address.in_file?;
        let functions = &self.table(elf).functions;
        let (range, name) =
            functions[..functions.partition_point(|(range, _)| range.start <= address)].last()?;
        range.contains(&address).then(|| demangle_auto((*name).into(), None).into())
    }

    /// The function, and then those that the compiler has inlined into it at this address.
    fn with_inlined(&mut self, address: &Address, function: String) -> Vec<Frame> {
        let mut frames = Vec::new();
        let has_time = Instant::now() < self.deadline;
        if let Some((elf, address)) = address.in_file {
            let table = self.table(elf);
            if let Some(path) = table.unread.take_if(|_| has_time) {
                table.lines = Loader::new(path).ok();
            }
            if let Some(Ok(mut found)) = table.lines.as_ref().map(|lines| lines.find_frames(address)) {
                while let Ok(Some(frame)) = found.next() {
                    let name = frame.function.as_ref().and_then(|name| Some(name.demangle().ok()?.into()));
                    let source = frame.location.and_then(source_line);
                    frames.push(Frame { function: name.unwrap_or(function.clone()), source });
                }
            }
        }
        let source = frames.pop().and_then(|outermost| outermost.source);
        frames.push(Frame { function, source });
        frames.reverse();
        frames
    }
}

impl Table {
    fn new(elf: &'static Elf) -> Self {
        let has_lines = elf.object.section_by_name(".debug_info").is_some();
        let with_lines =
            if has_lines { Some(elf) } else { debug_file(elf).map(|file| &*Box::leak(Box::new(file))) };
        let symbols = with_lines.unwrap_or(elf).object.symbols().chain(elf.object.dynamic_symbols());
        let symbols = symbols.filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 0);
        let function = |symbol: object::Symbol<'static, '_>| {
            // A version may follow the name.
            let name = symbol.name().ok()?.split('@').next()?;
            Some((symbol.address()..symbol.address() + symbol.size(), name))
        };
        let mut functions = Vec::from_iter(symbols.filter_map(function));
        functions.sort_by_key(|(range, name)| (range.start, name.starts_with('_'), name.len(), *name));
        functions.dedup_by_key(|(range, _)| range.start);
        Self { functions, unread: with_lines.and_then(|file| file.path.as_deref()), lines: None }
    }
}

fn is_in(address: &Address, libraries: &[&str]) -> bool {
    libraries.iter().any(|start| address.file_name.starts_with(start))
}

/// Where distributions' debug packages put it, or beside the stripped file.
fn debug_file(elf: &Elf) -> Option<Elf> {
    let by_id = elf.object.build_id().ok().flatten().and_then(|id| {
        let (first, rest) = id.split_first()?;
        Some(elf.root.join(format!("usr/lib/debug/.build-id/{first:02x}/{}.debug", hex::encode(rest))))
    });
    let link = elf.object.gnu_debuglink().ok().flatten();
    let beside =
        link.zip(elf.path.as_ref()).map(|((name, _), path)| path.with_file_name(OsStr::from_bytes(name)));
    let is_its_own = |file: &Elf| file.object.build_id().ok() == elf.object.build_id().ok();
    by_id.into_iter().chain(beside).find_map(|path| Elf::open(&path, &elf.root).filter(is_its_own))
}

fn source_line(location: Location<'_>) -> Option<String> {
    Some(format!("{}:{}", Path::new(location.file?).file_name()?.display(), location.line?))
}
