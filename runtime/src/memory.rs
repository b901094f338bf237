//! The process's memory allocator.

/// Has glibc keep some freed memory to be used again, and give back the rest. Call it before any thread is started.
///
/// By default glibc hands the buffers of each large message back to the system, and the next pays a page fault for
/// every 4 KiB. That halves the rate at which a backlog is read over gRPC.
pub fn tune_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::tune();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code)]
mod glibc {
    use std::{
        thread,
        time::{Duration, Instant},
    };

    const TRIM_INTERVAL: Duration = Duration::from_secs(10);
    /// A trim holds up allocations, so it is followed by a pause this many times as long.
    const PAUSE_PER_TRIM: u32 = 500;

    pub fn tune() {
        // Each arena keeps its own freed memory. With glibc's eight for each core, that was 100 MiB on two cores.
        let arenas = thread::available_parallelism().map_or(1, |cores| cores.get() as libc::c_int);
        for (parameter, value) in
            [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20), (libc::M_ARENA_MAX, arenas)]
        {
            // SAFETY: it takes two integers, and changes only where the allocator gets memory and when it returns it.
            unsafe { libc::mallopt(parameter, value) };
        }
        // Without the thread, the process only keeps more memory.
        _ = thread::Builder::new().name("trim".to_owned()).spawn(trim);
    }

    /// glibc by itself returns only the top of its heap. After a write to each of 100,000 ranges, 56 MiB lay below that.
    fn trim() {
        let mut pause = TRIM_INTERVAL;
        loop {
            thread::sleep(pause);
            let began = Instant::now();
            // SAFETY: it takes an integer, locks each arena, and releases only pages that are free.
            unsafe { libc::malloc_trim(0) };
            pause = TRIM_INTERVAL.max(began.elapsed() * PAUSE_PER_TRIM);
        }
    }
}
