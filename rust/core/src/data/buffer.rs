//! Aligned memory. Large buffers are recycled, last in first out, so they are mapped and often cached.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use crate::process::{PerProcess, lock};
use crate::{Error, Result};

pub const ALIGNMENT: usize = 64;
const RECYCLED_FROM: usize = 8 << 10;
const MAPPED_FROM: usize = 256 << 10;
const HUGE_PAGE: usize = 2 << 20;
const SPARE_BYTES: usize = 24 << 20;

/// Bytes that stay in place, unchanged, for as long as their owner lives.
pub trait Memory: Send + Sync {
    fn bytes(&self) -> &[u8];
}

pub type Owner = Arc<dyn Memory>;

struct Allocation {
    start: NonNull<u8>,
    capacity: usize,
    /// Absent if the memory came from the allocator.
    map: Option<MmapMut>,
}

// SAFETY: an allocation is plain memory with a single owner.
unsafe impl Send for Allocation {}
// SAFETY: it has no methods that change anything.
unsafe impl Sync for Allocation {}

impl Allocation {
    fn new(capacity: usize) -> Result<Self> {
        if capacity < MAPPED_FROM {
            // SAFETY: the layout's size is not zero.
            let start = NonNull::new(unsafe { alloc::alloc_zeroed(Self::layout(capacity)) });
            return Ok(Self {
                start: start.ok_or_else(|| Error::out_of_memory(capacity))?,
                capacity,
                map: None,
            });
        }
        let slack = if capacity >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let mut map = MmapMut::map_anon(capacity + slack).map_err(|_| Error::out_of_memory(capacity))?;
        let skipped = map.as_ptr().align_offset(slack.max(1));
        #[cfg(target_os = "linux")]
        if slack > 0 {
            let _ = map.advise_range(memmap2::Advice::HugePage, skipped, capacity);
        }
        Ok(Self { start: NonNull::from(&mut map[skipped..]).cast(), capacity, map: Some(map) })
    }

    fn layout(capacity: usize) -> Layout {
        Layout::from_size_align(capacity.max(1), ALIGNMENT).expect("the capacity is small")
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.map.is_none() {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), Self::layout(self.capacity)) }
        }
    }
}

#[derive(Default)]
struct Spares {
    oldest_first: VecDeque<Allocation>,
    spare_bytes: usize,
    lent_bytes: usize,
}

fn spares() -> &'static Mutex<Spares> {
    static SPARES: PerProcess<Mutex<Spares>> = PerProcess::new();
    SPARES.get(|_| Mutex::default())
}

impl Spares {
    fn lend(&mut self, capacity: usize) -> Option<Allocation> {
        self.lent_bytes += capacity;
        let fits = |spare: &Allocation| (capacity..=capacity + capacity / 2).contains(&spare.capacity);
        let spare = self.oldest_first.remove(self.oldest_first.iter().rposition(fits)?)?;
        self.spare_bytes -= spare.capacity;
        self.lent_bytes += spare.capacity - capacity;
        Some(spare)
    }

    /// Returns what is no longer worth keeping, to be freed outside the lock.
    fn take_back(&mut self, allocation: Allocation) -> Vec<Allocation> {
        self.lent_bytes = self.lent_bytes.saturating_sub(allocation.capacity);
        self.spare_bytes += allocation.capacity;
        self.oldest_first.push_back(allocation);
        // Batches too large for the allowance are worth keeping for as long as others are in flight.
        let largest = || self.oldest_first.iter().map(|spare| spare.capacity).max().unwrap_or(0);
        let extra = if self.spare_bytes > SPARE_BYTES { self.lent_bytes.min(8 * largest()) } else { 0 };
        let mut surplus = Vec::new();
        while self.spare_bytes > SPARE_BYTES + extra
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.spare_bytes -= oldest.capacity;
            surplus.push(oldest);
        }
        surplus
    }
}

/// Initialised, 64-byte-aligned bytes of no particular value.
pub struct Buffer {
    allocation: Option<Allocation>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        let allocation = if len < RECYCLED_FROM {
            Allocation::new(len)?
        } else if len > isize::MAX as usize / 2 {
            return Err(Error::out_of_memory(len));
        } else {
            // Sizes are rounded so that batches which differ a little can use each other's memory.
            let capacity = len.next_multiple_of(len.next_power_of_two() / 16);
            let spare = lock(spares()).lend(capacity);
            match spare {
                Some(spare) => spare,
                None => Allocation::new(capacity).inspect_err(|_| lock(spares()).lent_bytes -= capacity)?,
            }
        };
        Ok(Self { start: allocation.start.as_ptr() as usize, len, allocation: Some(allocation) })
    }

    pub fn address(&self) -> usize {
        self.start
    }

    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take().filter(|_| self.len >= RECYCLED_FROM) {
            let surplus = lock(spares()).take_back(allocation);
            drop(surplus);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the allocation holds at least `len` initialised bytes.
        unsafe { slice::from_raw_parts(self.start as *const u8, self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start as *mut u8, self.len) }
    }
}

impl Memory for Buffer {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// A buffer that is appended to while what it already holds is being read.
pub struct Slab {
    buffer: Buffer,
    filled: AtomicUsize,
    appending: Mutex<()>,
}

impl Slab {
    pub fn new(capacity: usize) -> Result<Self> {
        Ok(Self { buffer: Buffer::new(capacity)?, filled: AtomicUsize::new(0), appending: Mutex::new(()) })
    }

    pub fn capacity(&self) -> usize {
        self.buffer.len
    }

    pub fn room(&self) -> usize {
        self.buffer.len - self.filled.load(Ordering::Acquire)
    }

    /// Adds `len` bytes, for which there must be room, and has `fill` write them.
    pub fn append(&self, len: usize, fill: impl FnOnce(&mut [u8])) {
        let _appending = lock(&self.appending);
        assert!(len <= self.room());
        let filled = self.filled.load(Ordering::Acquire);
        // SAFETY: the range is inside the buffer, readers see only what is before it, and we hold the lock.
        fill(unsafe { slice::from_raw_parts_mut((self.buffer.start + filled) as *mut u8, len) });
        self.filled.store(filled + len, Ordering::Release);
    }
}

impl Memory for Slab {
    fn bytes(&self) -> &[u8] {
        // SAFETY: these bytes are inside the buffer, and are never written again.
        unsafe { slice::from_raw_parts(self.buffer.start as *const u8, self.filled.load(Ordering::Acquire)) }
    }
}
