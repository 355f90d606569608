//! Has libpmix's heap grow in huge pages.
//!
//! A reply and its stored values fill fresh memory. In small pages, the faults take a third of a large fence's time.

use std::{ffi::c_void, fs};

const HUGE_PAGE: usize = 2 << 20;
/// A step that collects less than this in all is spared the memory of a huge page.
const WORTHWHILE_BYTES: usize = 256 << 10;
/// glibc serves no larger block from a heap, and by itself keeps up to twice this when it is freed.
const LARGEST_BLOCK: usize = 32 << 20;
/// Address space only: pages are made when they are first used.
const STRETCH: usize = LARGEST_BLOCK - HUGE_PAGE;
/// Ours, the store's, and one that libpmix loses if it does the storing.
const COPIES_OF_A_REPLY: usize = 3;

/// Memory from `malloc` that is never used.
struct Block(*mut c_void);

// SAFETY: nothing else refers to the memory.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it is null or from `malloc`.
        unsafe { libc::free(self.0) }
    }
}

#[derive(Default)]
pub struct Heap {
    expected: usize,
    is_suitable: Option<bool>,
    /// What is left of the stretch that was last prepared.
    room: usize,
    /// Takes up the heap as far as that stretch's first huge page.
    spacer: Option<Block>,
}

impl Heap {
    /// Call on libpmix's thread, which has a heap of its own, when a reply of about this size is due.
    pub fn expect(&mut self, reply: usize) {
        self.expected = self.expected.saturating_add(reply);
        if self.expected >= WORTHWHILE_BYTES
            && self.room < reply.saturating_mul(COPIES_OF_A_REPLY)
            && *self.is_suitable.get_or_insert_with(this_process_suits)
        {
            self.spacer = None;
            (self.spacer, self.room) = (prepare_stretch(), STRETCH - 2 * HUGE_PAGE);
        }
        self.room = self.room.saturating_sub(reply);
    }
}

fn this_process_suits() -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    suits(&read("/sys/kernel/mm/transparent_hugepage/enabled"), &read("/proc/self/status"))
}

/// Under Slurm's `slurmstepd_memlock_all`, a whole stretch would be made and locked at once.
fn suits(huge_page_modes: &str, status: &str) -> bool {
    let locked = status.lines().find_map(|line| line.strip_prefix("VmLck:")?.split_whitespace().next());
    ["[always]", "[madvise]"].iter().any(|mode| huge_page_modes.contains(mode)) && locked == Some("0")
}

/// Borrows the heap's next stretch, marks it and gives it back. All of this only tunes, and may fail.
fn prepare_stretch() -> Option<Block> {
    // SAFETY: the advice changes no contents, and its range lies within the block.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_BLOCK as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * LARGEST_BLOCK as i32);
        let block = Some(libc::malloc(STRETCH)).filter(|block| !block.is_null())?;
        let lead = (block.addr() + 1).next_multiple_of(HUGE_PAGE) - block.addr();
        libc::madvise(block.byte_add(lead), STRETCH - HUGE_PAGE, libc::MADV_HUGEPAGE);
        let shrunk = libc::realloc(block, lead);
        Some(Block(if shrunk.is_null() { block } else { shrunk }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the kernel has been asked for huge pages at that address.
    fn is_advised(address: usize) -> bool {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let holds_address = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|bound| usize::from_str_radix(bound, 16).ok());
            Some((start?..end?).contains(&address))
        };
        let mut entry = maps.lines().skip_while(|line| holds_address(line) != Some(true));
        entry.find(|line| line.starts_with("VmFlags")).unwrap().split(' ').any(|flag| flag == "hg")
    }

    #[test]
    fn huge_pages_are_asked_for_only_once_much_is_collected() {
        let mut heap = Heap::default();
        heap.expect(WORTHWHILE_BYTES - 1);
        assert!(heap.spacer.is_none());
        heap.expect(1);
        let spacer = heap.spacer.as_ref().expect("this test needs transparent huge pages").0.addr();
        assert!(is_advised(spacer + HUGE_PAGE));
    }

    #[test]
    fn the_heap_is_left_alone_where_memory_is_locked_or_huge_pages_are_off() {
        let (on, unlocked) = ("always [madvise] never", "VmSize:\t 9000 kB\nVmLck:\t    0 kB\n");
        assert!(suits(on, unlocked));
        assert!(!suits(on, "VmLck:\t 9000 kB\n"));
        assert!(!suits("always madvise [never]", unlocked));
        assert!(!suits("", unlocked));
    }

    #[test]
    fn a_heap_that_does_not_grow_is_not_made_to() {
        // SAFETY: it only reads malloc's counters.
        let in_use = || unsafe { libc::mallinfo2() }.uordblks;
        let (mut heap, before) = (Heap::default(), in_use());
        (0..10_000).for_each(|_| heap.expect(STRETCH));
        assert!(in_use() < before + (1 << 30));
    }
}
