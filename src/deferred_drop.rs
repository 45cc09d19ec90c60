//! The queue of values that cannot be dropped immediately.
//!
//! Some values wait for a condition that has no notification, such as Candle dropping its last view
//! of a loan, or a device finishing its work. Those are polled. Others need the GIL, which the thread
//! that dropped them must not wait for. One background thread serves both, and runs only while the
//! queue has entries. Where no thread can be spawned, the calls that add entries do the polling.
//!
//! After a `fork`, the child spawns its own thread when it next adds an entry. At exit the thread
//! stops, and the remaining entries are left to the operating system.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

/// The interval between polls doubles from the first of these to the second while no value becomes ready.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(128);
/// Adding this many bytes to the queue amortizes polling one value.
const BYTES_PER_POLL: usize = 16 << 10;

/// A value that is dropped once it is ready.
pub(crate) trait Pending: Send {
    /// Runs under the queue's lock, so it must not block or drop a handle.
    fn is_ready(&mut self) -> bool;
}

/// Acquires the GIL, unless the interpreter has finalized, and calls [`drain_gil_queue`].
pub(crate) type AttachAndDrain = fn();

struct Queue {
    /// Keyed by an address that is unique to each value.
    polled: BTreeMap<usize, Box<dyn Pending>>,
    /// The polls that recent additions have amortized.
    credit: usize,
    gil_queue: Vec<Box<dyn Send>>,
    attach: Option<AttachAndDrain>,
    thread: Option<Thread>,
    /// The threads that have taken values out, and are still dropping them.
    active_drops: usize,
    /// Whether the queue's thread is dropping values.
    thread_is_busy: bool,
    exiting: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    polled: BTreeMap::new(),
    credit: 0,
    gil_queue: Vec::new(),
    attach: None,
    thread: None,
    active_drops: 0,
    thread_is_busy: false,
    exiting: false,
});

/// Copies of the queue's state, so that the usual call skips its lock.
static POLLED_COUNT: AtomicUsize = AtomicUsize::new(0);
static HAS_GIL_QUEUE_ENTRIES: AtomicBool = AtomicBool::new(false);

thread_local!(static LOCAL_DROP_DEPTH: Cell<usize> = const { Cell::new(0) });

fn lock_queue() -> MutexGuard<'static, Queue> {
    #[cfg(unix)]
    fork::HANDLERS.register();
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Drops `value`, which holds about `bytes` of memory, once it is ready. `key` is an address that
/// no other waiting value has.
///
/// A program that adds values faster than the thread polls must not accumulate memory. So this also
/// polls every entry, whenever the values and bytes added since it last did amortize that work.
pub(crate) fn defer_until_ready(key: usize, bytes: usize, value: Box<dyn Pending>) {
    let mut queue = lock_queue();
    queue.polled.insert(key, value);
    POLLED_COUNT.store(queue.polled.len(), SeqCst);
    queue.credit = queue.credit.saturating_add(1 + bytes / BYTES_PER_POLL);
    queue.start_thread();
    // Either way this value is polled, in case its condition was met, and `poll_entry` called, just now.
    let keys = if queue.credit >= queue.polled.len() { 0..=usize::MAX } else { key..=key };
    drop_ready(queue, keys);
}

/// Polls the value that waits under `key`, if there is one.
#[inline]
pub(crate) fn poll_entry(key: usize) {
    if POLLED_COUNT.load(SeqCst) != 0 {
        drop_ready(lock_queue(), key..=key);
    }
}

/// Releases every polled value that is ready, and returns how many there were.
pub(crate) fn sweep() -> usize {
    let mut released = 0;
    loop {
        // Releasing one value can make another ready, and so can a release that is under way elsewhere.
        match drop_ready(wait_until(|queue| queue.active_drops == LOCAL_DROP_DEPTH.get()), 0..=usize::MAX) {
            0 => return released,
            more => released += more,
        }
    }
}

fn drop_ready(mut queue: MutexGuard<'_, Queue>, keys: std::ops::RangeInclusive<usize>) -> usize {
    if keys == (0..=usize::MAX) {
        queue.credit = 0;
    }
    let ready: Vec<_> =
        queue.polled.range_mut(keys).filter_map(|(&key, value)| value.is_ready().then_some(key)).collect();
    if ready.is_empty() {
        return 0;
    }
    let values: Vec<_> = ready.iter().filter_map(|key| queue.polled.remove(key)).collect();
    POLLED_COUNT.store(queue.polled.len(), SeqCst);
    queue.active_drops += 1;
    drop(queue);
    LOCAL_DROP_DEPTH.set(LOCAL_DROP_DEPTH.get() + 1);
    drop_each(values);
    LOCAL_DROP_DEPTH.set(LOCAL_DROP_DEPTH.get() - 1);
    lock_queue().active_drops -= 1;
    ready.len()
}

/// One value's panic has been reported, and must not keep the others from being released.
fn drop_each<T>(values: Vec<T>) {
    values.into_iter().for_each(|value| drop(catch_unwind(AssertUnwindSafe(|| drop(value)))));
}

/// Drops `value` on the next thread that calls [`drain_gil_queue`]. The queue's own does so through `attach`.
#[cold]
pub(crate) fn defer_until_gil(attach: AttachAndDrain, value: Box<dyn Send>) {
    let mut queue = lock_queue();
    queue.gil_queue.push(value);
    queue.attach = Some(attach);
    HAS_GIL_QUEUE_ENTRIES.store(true, Relaxed);
    queue.start_thread();
    queue.thread.iter().for_each(Thread::unpark);
}

#[inline]
pub(crate) fn has_gil_queue_entries() -> bool {
    HAS_GIL_QUEUE_ENTRIES.load(Relaxed)
}

/// Drops the values that wait for the GIL, which this thread must hold.
pub(crate) fn drain_gil_queue() {
    // Dropping one value can add another.
    while has_gil_queue_entries() {
        let mut queue = lock_queue();
        let values = std::mem::take(&mut queue.gil_queue);
        HAS_GIL_QUEUE_ENTRIES.store(false, Relaxed);
        drop(queue);
        drop_each(values);
    }
}

impl Queue {
    /// If no thread can start, the next call tries again.
    fn start_thread(&mut self) {
        if self.thread.is_none() && !self.exiting {
            static STOPS_AT_EXIT: AtomicBool = AtomicBool::new(false);
            let spawned = thread::Builder::new().name("dlbridge-drop".into()).spawn(run_background_thread);
            self.thread = spawned.ok().map(|handle| handle.thread().clone());
            if self.thread.is_some() && !STOPS_AT_EXIT.swap(true, Relaxed) {
                stop_at_exit();
            }
        }
    }
}

fn run_background_thread() {
    let mut interval = MIN_POLL_INTERVAL;
    loop {
        thread::park_timeout(interval);
        let mut queue = lock_queue();
        if queue.exiting || (queue.polled.is_empty() && queue.gil_queue.is_empty()) {
            queue.thread = None;
            return;
        }
        queue.thread_is_busy = true;
        let attach = queue.attach.filter(|_| !queue.gil_queue.is_empty());
        let released = drop_ready(queue, 0..=usize::MAX);
        // No value leaves the queue before the GIL is acquired, so its holder can drain the queue meanwhile.
        attach.inspect(|attach| attach());
        lock_queue().thread_is_busy = false;
        interval = if released == 0 { MAX_POLL_INTERVAL.min(2 * interval) } else { MIN_POLL_INTERVAL };
    }
}

/// The wait is bounded, because a foreign deleter may need a lock that this thread holds.
fn wait_until(condition: impl Fn(&Queue) -> bool) -> MutexGuard<'static, Queue> {
    for _ in 0..2000 {
        if let Some(queue) = Some(lock_queue()).filter(|queue| condition(queue)) {
            return queue;
        }
        thread::sleep(MIN_POLL_INTERVAL);
    }
    lock_queue()
}

/// Keeps the queue's thread from releasing anything more, since the libraries that it would call are shutting down.
pub(crate) extern "C" fn stop_thread() {
    lock_queue().exiting = true;
    drop(wait_until(|queue| !queue.thread_is_busy));
}

/// Has [`stop_thread`] run before the exit handler of every library that has started by now.
pub(crate) fn stop_at_exit() {
    #[cfg(any(unix, windows))]
    {
        unsafe extern "C" {
            safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
        }
        atexit(stop_thread);
    }
}

#[cfg(unix)]
mod fork {
    use std::cell::Cell;
    use std::sync::MutexGuard;

    use super::{LOCAL_DROP_DEPTH, Queue, lock_queue};

    pub(super) static HANDLERS: crate::fork::ForkHandlers =
        crate::fork::ForkHandlers::new(before_fork, in_parent, in_child);

    thread_local!(static GUARD: Cell<Option<MutexGuard<'static, Queue>>> = const { Cell::new(None) });

    extern "C" fn before_fork() {
        let _ = GUARD.try_with(|guard| guard.set(Some(lock_queue())));
    }

    extern "C" fn in_parent() {
        let _ = GUARD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        if let Ok(Some(mut queue)) = GUARD.try_with(Cell::take) {
            (queue.thread, queue.thread_is_busy, queue.active_drops) = (None, false, LOCAL_DROP_DEPTH.get());
        }
    }
}
