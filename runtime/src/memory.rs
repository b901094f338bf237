//! The process's memory allocator.

/// Has glibc keep some freed memory, to be used again. Call it before any thread is started.
///
/// By default glibc hands the buffers of each large message back to the system, and the next pays a page fault for
/// every 4 KiB. That halves the rate at which a backlog is read over gRPC.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)] {
        // SAFETY: it takes two integers, and changes only when the allocator asks the system for memory or returns it.
        #[expect(unsafe_code)]
        unsafe {
            libc::mallopt(parameter, bytes);
        }
    }
}
