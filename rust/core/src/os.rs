//! The system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use memmap2::{Mmap, MmapOptions};

/// Maps the first `length` bytes of a cache file.
pub fn map(file: &File, length: usize) -> io::Result<Mmap> {
    // SAFETY: feedline never changes or shortens bytes that it has mapped or published.
    let map = unsafe { MmapOptions::new().len(length).map(file) }?;
    // Where the page cache has huge pages, a shuffled read then misses the TLB far less.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(map)
}

/// Starts writing a range to disk, so that the final sync has little left to wait for.
pub fn start_writeback(file: &File, offset: u64, length: u64) {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::sync_file_range(file.as_raw_fd(), offset as _, length as _, libc::SYNC_FILE_RANGE_WRITE);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (file, offset, length);
}

/// Tries for an advisory lock on one byte, which lasts until the file is closed or the process dies.
/// False only if another process has it: where locks are unsupported, everybody gets them.
pub fn try_lock_byte(file: &File, offset: u64) -> bool {
    #[cfg(target_os = "linux")]
    const COMMAND: libc::c_int = libc::F_OFD_SETLK;
    #[cfg(not(target_os = "linux"))]
    const COMMAND: libc::c_int = libc::F_SETLK;
    // SAFETY: all zeros is a valid `flock`, and it outlives the call.
    let status = unsafe {
        let mut range: libc::flock = std::mem::zeroed();
        range.l_type = libc::F_WRLCK as _;
        range.l_start = offset as _;
        range.l_len = 1;
        libc::fcntl(file.as_raw_fd(), COMMAND, &range)
    };
    status == 0 || !matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EAGAIN | libc::EACCES))
}

pub fn process_exists(id: u32) -> bool {
    // SAFETY: signal 0 delivers nothing.
    let status = unsafe { libc::kill(id as _, 0) };
    status == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH)
}

/// Identifies the set of processes that `process_exists` can see.
pub fn host_identity() -> Vec<u8> {
    let mut name = [0u8; 256];
    // SAFETY: the length is that of the buffer.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    [&name, namespace.as_os_str().as_encoded_bytes()].concat()
}

/// A count that grows whenever this thread has read from a disk.
pub fn disk_reads() -> u64 {
    #[cfg(target_os = "linux")]
    const WHO: libc::c_int = libc::RUSAGE_THREAD;
    #[cfg(not(target_os = "linux"))]
    const WHO: libc::c_int = libc::RUSAGE_SELF;
    // SAFETY: all zeros is a valid `rusage`, and it outlives the call.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(WHO, &mut usage);
        usage
    };
    (usage.ru_inblock + usage.ru_majflt) as u64
}

pub fn thread_cpu_time() -> std::time::Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Asks the processor to start loading the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address as *const i8, std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
