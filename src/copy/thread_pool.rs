//! The worker threads for large copies.
//!
//! A general pool does not fit: the child of a `fork` inherits it without its threads, and its caller
//! waits for every worker to wake, which takes as long as copying several megabytes. Here the caller
//! publishes a job, starts on it immediately, and waits only for the workers that joined.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long a waiting thread spins before it sleeps. Waking it takes as long as copying a megabyte.
const SPIN_DURATION: Duration = Duration::from_micros(50);
/// How long an idle worker sleeps before it exits.
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Job {
    id: u64,
    /// Borrowed from the caller of [`ThreadPool::run`], for as long as the job is listed.
    work: Work<'static>,
    /// The number of workers that can still join.
    worker_slots: usize,
    /// The number of workers that are running `work`.
    active_workers: usize,
    panicked: bool,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    next_id: u64,
    /// The number of workers that are running or being spawned.
    worker_count: usize,
}

impl State {
    fn find_job_index(&self, id: u64) -> usize {
        self.jobs.iter().position(|job| job.id == id).expect("a job is listed until its caller returns")
    }

    fn get_job(&mut self, id: u64) -> &mut Job {
        let index = self.find_job_index(id);
        &mut self.jobs[index]
    }
}

type Guard<'a> = MutexGuard<'a, State>;

/// A condition variable whose waiters can spin before they sleep.
///
/// The counters are only an optimization. Every decision is made under the lock.
#[derive(Default)]
struct Signal {
    condvar: Condvar,
    generation: AtomicUsize,
    /// Accessed only under the lock. If it is zero, `notify` makes no system call.
    sleeper_count: AtomicUsize,
}

impl Signal {
    /// Unlocks `state`, and wakes up to `count` sleeping threads.
    fn notify(&self, state: Guard<'_>, count: usize) {
        let sleeper_count = self.sleeper_count.load(Relaxed);
        drop(state);
        self.generation.fetch_add(1, Relaxed);
        if count < sleeper_count {
            (0..count).for_each(|_| self.condvar.notify_one());
        } else if sleeper_count > 0 {
            self.condvar.notify_all();
        }
    }

    /// Unlocks `state`, and spins until the next `notify` or until `deadline` has passed.
    fn spin_until(&self, state: Guard<'_>, deadline: Instant) {
        let initial_generation = self.generation.load(Relaxed);
        drop(state);
        while self.generation.load(Relaxed) == initial_generation && Instant::now() < deadline {
            std::hint::spin_loop();
        }
    }
}

#[derive(Default)]
pub(super) struct ThreadPool {
    state: Mutex<State>,
    job_published: Signal,
    worker_finished: Signal,
}

impl ThreadPool {
    /// Calls `work(0)`. Up to `worker_slots` workers call it concurrently, each with a distinct index from 1.
    pub(super) fn run(&'static self, worker_slots: usize, work: Work<'_>) {
        // SAFETY: only the lifetime changes. A worker uses `work` only while the job counts it in
        // `active_workers`, and this function neither returns nor unwinds until that and `worker_slots` are zero.
        let static_work = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
        let mut state = self.lock();
        let (id, spawn_count) = (state.next_id, worker_slots.saturating_sub(state.worker_count));
        state.jobs.push(Job { id, work: static_work, worker_slots, active_workers: 0, panicked: false });
        state.next_id += 1;
        state.worker_count += spawn_count;
        self.job_published.notify(state, worker_slots);

        let result = catch_unwind(AssertUnwindSafe(|| {
            self.spawn_workers(spawn_count);
            work(0);
        }));

        let mut state = self.lock();
        state.get_job(id).worker_slots = 0;
        while state.get_job(id).active_workers > 0 {
            state = self.wait_until(state, &self.worker_finished, |state| state.get_job(id).active_workers == 0).0;
        }
        let index = state.find_job_index(id);
        let job = state.jobs.remove(index);
        drop(state);
        assert!(result.is_ok() && !job.panicked, "a thread panicked during a copy");
    }

    /// Spawns as many of `count` workers as the system allows, possibly none.
    fn spawn_workers(&'static self, count: usize) {
        let spawn =
            |_: &usize| std::thread::Builder::new().name("dlbridge-copy".into()).spawn(|| self.run_worker()).is_ok();
        let spawned_count = (0..count).take_while(spawn).count();
        if spawned_count < count {
            self.lock().worker_count -= count - spawned_count;
        }
    }

    fn run_worker(&self) {
        let mut state = self.lock();
        loop {
            if let Some(job) = state.jobs.iter_mut().find(|job| job.worker_slots > 0) {
                let (id, work, worker_index) = (job.id, job.work, job.worker_slots);
                job.worker_slots -= 1;
                job.active_workers += 1;
                drop(state);
                let panicked = catch_unwind(AssertUnwindSafe(move || work(worker_index))).is_err();
                state = self.lock();
                state.get_job(id).panicked |= panicked;
                state.get_job(id).active_workers -= 1;
                self.worker_finished.notify(state, usize::MAX);
                state = self.lock();
            } else {
                // A job that ends before this worker wakes still resets the timeout, since another is likely.
                let next_id = state.next_id;
                let has_new_job;
                (state, has_new_job) = self.wait_until(state, &self.job_published, |state| state.next_id != next_id);
                if !has_new_job {
                    state.worker_count -= 1;
                    return;
                }
            }
        }
    }

    /// Waits for up to [`IDLE_TIMEOUT`] until `is_ready` holds, and returns whether it does.
    ///
    /// Only a worker, or a caller whose job a worker joined, calls this. So a target without threads
    /// never reads the clock, which it may also lack.
    fn wait_until<'a>(
        &'a self,
        mut state: Guard<'a>,
        signal: &Signal,
        is_ready: impl Fn(&mut State) -> bool,
    ) -> (Guard<'a>, bool) {
        let deadline = Instant::now() + SPIN_DURATION;
        while Instant::now() < deadline {
            signal.spin_until(state, deadline);
            state = self.lock();
            if is_ready(&mut state) {
                return (state, true);
            }
        }
        signal.sleeper_count.fetch_add(1, Relaxed);
        let wait_result = signal.condvar.wait_timeout_while(state, IDLE_TIMEOUT, |state| !is_ready(state));
        let (state, timeout) = wait_result.unwrap_or_else(PoisonError::into_inner);
        signal.sleeper_count.fetch_sub(1, Relaxed);
        (state, !timeout.timed_out())
    }

    fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn create_pool() -> &'static ThreadPool {
        // A pool is never freed, so it must stay reachable for a leak checker.
        static POOLS: Mutex<Vec<&ThreadPool>> = Mutex::new(Vec::new());
        let pool = &*Box::leak(Box::default());
        POOLS.lock().unwrap().push(pool);
        pool
    }

    /// Runs a job that waits for all its threads, and returns their sorted indices.
    fn collect_indices(pool: &'static ThreadPool, worker_slots: usize) -> Vec<usize> {
        let (barrier, indices) = (Barrier::new(worker_slots + 1), Mutex::new(Vec::new()));
        pool.run(worker_slots, &|index| {
            barrier.wait();
            indices.lock().unwrap().push(index);
        });
        let mut indices = indices.into_inner().unwrap();
        indices.sort_unstable();
        indices
    }

    /// Runs a job on three threads, and returns whether the caller panicked.
    fn run_with_panic(pool: &'static ThreadPool, panicking_index: usize) -> bool {
        let barrier = Barrier::new(3);
        let work = |index| {
            barrier.wait();
            assert_ne!(index, panicking_index);
        };
        catch_unwind(|| pool.run(2, &work)).is_err()
    }

    #[test]
    fn each_slot_runs_once() {
        let pool = create_pool();
        for worker_slots in [1, 40, 7, 40] {
            assert_eq!(collect_indices(pool, worker_slots), Vec::from_iter(0..=worker_slots));
        }
    }

    #[test]
    fn idle_workers_exit_and_respawn() {
        let pool = create_pool();
        for _ in 0..2 {
            assert_eq!(collect_indices(pool, 3), [0, 1, 2, 3]);
            let deadline = Instant::now() + Duration::from_secs(60);
            while pool.lock().worker_count > 0 {
                assert!(Instant::now() < deadline, "idle workers did not exit");
                std::thread::sleep(IDLE_TIMEOUT / 4);
            }
        }
    }

    #[test]
    fn run_waits_for_active_workers() {
        let pool = create_pool();
        let run_job = |round: usize| {
            let active_count = AtomicUsize::new(0);
            pool.run(1 + round % 12, &|_| {
                active_count.fetch_add(1, Relaxed);
                std::thread::yield_now();
                active_count.fetch_sub(1, Relaxed);
            });
            assert_eq!(active_count.into_inner(), 0);
        };
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| (0..300).for_each(run_job))));
        let state = pool.lock();
        assert!(state.jobs.is_empty() && state.worker_count <= 12);
    }

    #[test]
    fn panic_propagates_to_caller() {
        let pool = create_pool();
        assert!((0..3).all(|index| run_with_panic(pool, index)));
    }

    #[test]
    fn pool_is_usable_after_panic() {
        let pool = create_pool();
        assert!(run_with_panic(pool, 1));
        assert!(!run_with_panic(pool, usize::MAX));
    }
}
