//! The number of threads that a copy uses, and the distribution of its tasks among them.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::thread_pool::ThreadPool;
use crate::error::Result;

/// The bytes, read plus written, that justify waking a worker: about 8 microseconds of copying.
const BYTES_PER_THREAD: usize = 1 << 20;
/// A copy is limited by memory bandwidth, so by default it does not use every core of a large machine.
const MAX_DEFAULT_THREADS: usize = 8;
/// The number of batches that each thread's range of tasks is divided into.
const BATCHES_PER_THREAD: usize = 32;

/// The last argument of [`set_copy_threads`].
static THREAD_LIMIT: AtomicUsize = AtomicUsize::new(0);

/// Sets the maximum number of threads for one copy or cast on the host, including the calling thread.
///
/// A `limit` of 1 starts no thread. A `limit` of 0 restores the default: the minimum of the available
/// cores, 8, `RAYON_NUM_THREADS` and `OMP_NUM_THREADS`. These are read at the first large copy, and
/// again in the child of a `fork`. A nonzero `limit` overrides all of them, and a child inherits it.
///
/// ```
/// dlbridge::set_copy_threads(1); // for example, in one of many worker processes
/// ```
pub fn set_copy_threads(limit: usize) {
    THREAD_LIMIT.store(limit, Relaxed);
}

fn read_default_limit() -> usize {
    let mut limit = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_THREADS);
    for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
        limit = limit.min(std::env::var(name).ok().and_then(|text| parse_limit(&text)).unwrap_or(limit));
    }
    limit
}

/// OpenMP accepts a list, whose first number is for the outermost level. Zero or invalid text sets no limit.
fn parse_limit(text: &str) -> Option<usize> {
    text.split(',').next()?.trim().parse().ok().filter(|&limit| limit > 0)
}

/// State that the child of a `fork` must not inherit. The child has no workers, the pool's mutex can be
/// locked permanently, and the child's cores and environment can differ.
struct ProcessState {
    default_limit: usize,
    pool: ThreadPool,
}

impl ProcessState {
    /// This does not use a `OnceLock`, which cannot be reset and could be inherited during initialization.
    fn get() -> &'static Self {
        static CURRENT: AtomicPtr<ProcessState> = AtomicPtr::new(std::ptr::null_mut());

        let mut current = CURRENT.load(Acquire);
        if current.is_null() {
            #[cfg(unix)]
            {
                extern "C" fn reset_state() {
                    CURRENT.store(std::ptr::null_mut(), Relaxed);
                }
                // SAFETY: the handler only stores to an atomic, which is async-signal-safe and idempotent.
                unsafe { libc::pthread_atfork(None, None, Some(reset_state)) };
            }
            let new =
                Box::into_raw(Box::new(Self { default_limit: read_default_limit(), pool: ThreadPool::default() }));
            current = CURRENT.compare_exchange(current, new, AcqRel, Acquire).err().unwrap_or(new);
            if current != new {
                // SAFETY: `new` is from `Box::into_raw`, and the failed exchange did not publish it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
        // SAFETY: `current` is a published pointer, and those are never freed.
        unsafe { &*current }
    }
}

/// The number of tasks taken from one thread's range, aligned to prevent false sharing.
#[derive(Default)]
#[repr(align(128))]
struct TaskCounter(AtomicUsize);

/// Returns the next range of tasks for one thread, or `None` when no task remains.
pub(super) type Batches<'a> = &'a mut dyn FnMut() -> Option<Range<usize>>;

/// Calls `work` once on each of one or more threads. Their batches cover `0..task_count` exactly once,
/// unless `work` fails. `total_bytes` is the memory traffic of all tasks.
pub(super) fn run_in_parallel(
    task_count: usize,
    total_bytes: usize,
    work: &(dyn Fn(Batches<'_>) -> Result<()> + Sync),
) -> Result<()> {
    let thread_count = match ((total_bytes / BYTES_PER_THREAD).min(task_count), THREAD_LIMIT.load(Relaxed)) {
        (0 | 1, _) => 1,
        (useful_count, 0) => useful_count.min(ProcessState::get().default_limit),
        (useful_count, limit) => useful_count.min(limit),
    };
    if thread_count == 1 {
        let mut only_batch = Some(0..task_count);
        return work(&mut || only_batch.take());
    }
    // Each thread starts on its own range, so that two rarely fault on the same huge page. It then
    // steals from the other ranges, so that a late or missing thread delays nothing.
    let range_len = task_count.div_ceil(thread_count);
    let batch_len = range_len.div_ceil(BATCHES_PER_THREAD);
    let (inline_counters, heap_counters): ([TaskCounter; MAX_DEFAULT_THREADS], Vec<TaskCounter>);
    let counters = if thread_count <= MAX_DEFAULT_THREADS {
        inline_counters = Default::default();
        &inline_counters[..]
    } else {
        heap_counters = (0..thread_count).map(|_| TaskCounter::default()).collect();
        &heap_counters[..]
    };
    let first_error = OnceLock::new();
    ProcessState::get().pool.run(thread_count - 1, &|thread_index| {
        let mut finished_ranges = 0;
        let result = work(&mut || {
            while finished_ranges < thread_count && first_error.get().is_none() {
                let range = (thread_index + finished_ranges) % thread_count;
                let start = range * range_len + counters[range].0.fetch_add(batch_len, Relaxed);
                let end = task_count.min((range + 1) * range_len).min(start + batch_len);
                if start < end {
                    return Some(start..end);
                }
                finished_ranges += 1;
            }
            None
        });
        if let Err(error) = result {
            first_error.get_or_init(|| error);
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::parse_limit;

    #[test]
    fn parse_limit_reads_first_number() {
        assert_eq!(["1", " 3 ", "4,2", "4 ,x"].map(parse_limit), [1, 3, 4, 4].map(Some));
    }

    #[test]
    fn parse_limit_rejects_invalid_text() {
        assert_eq!(["", "0", "0,2", ",2", "-1", "2.5", "all", "99999999999999999999999"].map(parse_limit), [None; 8]);
    }
}
