//! The files that ranks have mapped. Each is opened once, and stays mapped until the sampler exits.

use crate::process;
use framehop::ExplicitModuleSectionInfo;
use memmap2::Mmap;
use nix::unistd::Pid;
use object::{Object, ObjectSection, ObjectSegment};
use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::{self, File},
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::FileExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

/// An executable line of `/proc/PID/maps`.
pub struct Mapping {
    pub range: Range<u64>,
    offset: u64,
    device: String,
    inode: u64,
    path: PathBuf,
}

impl Mapping {
    pub fn all_of(process: Pid) -> Option<Vec<Self>> {
        Some(process::read(process, "maps")?.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut word = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = word()?.split_once('-')?;
        word().filter(|rights| rights.contains('x'))?;
        let (offset, device, inode) = (hex(word()?)?, word()?.into(), word()?.parse().ok()?);
        let path = OsStr::from_bytes(fields.next()?.trim_ascii_start()).into();
        Some(Self { range: hex(start)?..hex(end)?, offset, device, inode, path })
    }

    pub fn name(&self) -> String {
        self.path.file_name().map_or("unknown code".into(), |name| name.to_string_lossy().into())
    }
}

pub struct Elf {
    /// By which this process can open it. The kernel's own code for clocks has none.
    pub path: Option<PathBuf>,
    /// The root of the file system of the rank that first used it.
    pub root: PathBuf,
    pub object: object::File<'static>,
}

impl Elf {
    pub fn open(path: &Path, root: &Path) -> Option<Self> {
        // SAFETY: if the file is cut short meanwhile, a signal ends the sampler, which the server reports.
        let bytes = unsafe { Mmap::map(&File::open(path).ok()?) }.ok()?;
        let object = object::File::parse(&**Box::leak(Box::new(bytes))).ok()?;
        Some(Self { path: Some(path.into()), root: root.into(), object })
    }

    /// What is added to the file's addresses where it is mapped.
    pub fn bias(&self, mapping: &Mapping, address: u64) -> Option<u64> {
        let offset = address - mapping.range.start + mapping.offset;
        self.object.segments().find_map(|segment| {
            let (start, size) = segment.file_range();
            let within = offset.checked_sub(start).filter(|&within| within < size)?;
            Some(address.wrapping_sub(segment.address() + within))
        })
    }

    pub fn unwind_sections(&self) -> ExplicitModuleSectionInfo<&'static [u8]> {
        let section = |name| self.object.section_by_name(name);
        let range = |name| section(name).map(|found| found.address()..found.address() + found.size());
        let data = |name| section(name)?.data().ok();
        ExplicitModuleSectionInfo {
            text_svma: range(".text"),
            got_svma: range(".got"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            debug_frame: data(".debug_frame"),
            ..Default::default()
        }
    }
}

#[derive(Default)]
pub struct Files(HashMap<(String, u64, PathBuf), Option<&'static Elf>>);

impl Files {
    pub fn of(&mut self, process: Pid, memory: &File, mapping: &Mapping) -> Option<&'static Elf> {
        let key = (mapping.device.clone(), mapping.inode, mapping.path.clone());
        *self.0.entry(key).or_insert_with(|| Some(Box::leak(Box::new(load(process, memory, mapping)?))))
    }
}

fn load(process: Pid, memory: &File, mapping: &Mapping) -> Option<Elf> {
    let root = PathBuf::from(format!("/proc/{process}/root"));
    if mapping.path == Path::new("[vdso]") {
        let bytes = vec![0; (mapping.range.end - mapping.range.start) as usize].leak();
        memory.read_exact_at(bytes, mapping.range.start).ok()?;
        return Some(Elf { path: None, root, object: object::File::parse(&*bytes).ok()? });
    }
    // The path is the container's own after a pivot_root, and the host's after a chroot. `exe` still leads to a program
    // that has been rebuilt since. Some overlays show another inode than the file's, so the first path serves anyway.
    let in_root = root.join(mapping.path.strip_prefix("/").ok()?);
    let candidates = [&in_root, &mapping.path, &root.with_file_name("exe")];
    let is_same = |path: &&PathBuf| fs::metadata(path).is_ok_and(|file| file.ino() == mapping.inode);
    Elf::open(candidates.into_iter().find(is_same).unwrap_or(&in_root), &root)
}
