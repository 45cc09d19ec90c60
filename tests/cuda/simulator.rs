//! The simulated driver's own functions. On a real driver, they count and change nothing.

use std::sync::OnceLock;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

fn function<F: Copy>(name: &str) -> Option<F> {
    static DRIVER: OnceLock<libloading::Library> = OnceLock::new();
    let driver = DRIVER.get_or_init(|| unsafe { libloading::Library::new("libcuda.so.1") }.unwrap());
    unsafe { driver.get::<F>(name) }.ok().map(|symbol| *symbol)
}

pub fn faults_and_live_objects() -> (i64, i64) {
    let count = |name| function::<extern "C" fn() -> i64>(name).map_or(0, |count| count());
    (count("sim_faults"), count("sim_live"))
}

/// The allocations, copies, host waits, event records and stream waits that `work` makes on this thread.
pub fn driver_calls<R>(work: impl FnOnce() -> R) -> (R, Option<[i64; 5]>) {
    let (take, mut calls) = (function::<extern "C" fn(&mut [i64; 5])>("sim_take_calls"), [0; 5]);
    take.inspect(|take| take(&mut calls));
    let result = work();
    (result, take.map(|take| (take(&mut calls), calls).1))
}

/// Runs `work` with its copies to pageable memory put off like any other queued work.
pub fn with_late_downloads<R>(work: impl FnOnce() -> R) -> R {
    let set = function::<extern "C" fn(i32)>("sim_late_downloads");
    set.inspect(|set| set(1));
    let result = work();
    set.inspect(|set| set(0));
    result
}

/// Runs all the queued work that is not stuck behind a blocked kernel, as a GPU would in time.
pub fn run_all_that_can() {
    function::<extern "C" fn()>("sim_run_all_that_can").inspect(|run| run());
}

/// How many times `stream` has been made to wait for an event, by any thread.
pub fn stream_waits(stream: &CudaStream) -> Option<i64> {
    let waits = function::<unsafe extern "C" fn(CUstream) -> i64>("sim_stream_waits")?;
    stream.context().bind_to_thread().unwrap();
    Some(unsafe { waits(stream.cu_stream()) })
}

/// How many faults `misuse` causes, which then do not fail the test. On a real driver, it is not run.
pub fn faults_of(misuse: impl FnOnce()) -> Option<i64> {
    let forgive = function::<extern "C" fn(i64)>("sim_forgive_faults")?;
    let (before, _) = faults_and_live_objects();
    misuse();
    let faults = faults_and_live_objects().0 - before;
    forgive(faults);
    Some(faults)
}

/// That the simulator catches what the other tests count on it to catch.
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use cudarc::driver::{result, sys};

    use super::*;
    use crate::device::{Bench, VALUES, on_a_thread_that_ends};

    fn assert_one_fault(misuse: impl FnOnce()) {
        assert!(matches!(faults_of(misuse), None | Some(1)));
    }

    #[test]
    fn a_use_of_a_destroyed_stream_is_a_fault() {
        let bench = Bench::new();
        let (stream, event) = (bench.stream(), bench.stream().record_event(None).unwrap());
        bench.destroy(stream.clone());
        let raw = stream.cu_stream();
        assert_one_fault(|| assert!(event.record(&stream).is_err()));
        assert_one_fault(|| assert!(stream.wait(&event).is_err()));
        assert_one_fault(|| assert!(stream.synchronize().is_err()));
        assert_one_fault(|| assert!(stream.capture_status().is_err()));
        assert_one_fault(|| assert!(unsafe { sys::cuStreamGetFlags(raw, &mut 0) }.result().is_err()));
    }

    #[test]
    fn a_host_wait_that_cannot_end_is_a_fault() {
        let bench = Bench::new();
        assert_one_fault(|| {
            let (stream, follower) = (bench.stream(), bench.stream());
            let blocked = bench.block(&stream);
            follower.join(&stream).unwrap();
            follower.synchronize().unwrap();
            assert!(catch_unwind(AssertUnwindSafe(|| drop(blocked))).is_err());
        });
    }

    #[test]
    fn a_rank_that_is_ordered_after_its_peer_is_a_fault() {
        let bench = Bench::new();
        assert_one_fault(|| {
            let (first, second) = (bench.stream(), bench.stream());
            let [a, b] = bench.rendezvous();
            a.launch(&first);
            second.join(&first).unwrap();
            b.launch(&second);
            second.synchronize().unwrap();
            assert!(bench.take_missed_rendezvous());
        });
    }

    #[test]
    fn a_thread_that_ends_with_its_own_stream_busy_after_using_the_pool_is_a_fault() {
        let bench = Bench::new();
        let (own, other) = (bench.context.per_thread_stream(), bench.stream());
        let allocate = |on: &CudaStream| unsafe { result::malloc_async(on.cu_stream(), 16) }.unwrap();
        let free = |address, on: &CudaStream| unsafe { result::free_async(address, on.cu_stream()) }.unwrap();
        assert_one_fault(|| free(on_a_thread_that_ends(|| (bench.stall(&own), allocate(&own)).1), &other));
        assert_one_fault(|| {
            let address = allocate(&other);
            on_a_thread_that_ends(|| (bench.stall(&own), free(address, &own)));
        });
    }

    #[test]
    fn all_work_can_be_run_but_for_what_is_blocked() {
        let bench = Bench::new();
        let (stuck, follower, free) = (bench.stream(), bench.stream(), bench.stream());
        let (from, to) = (bench.upload(&VALUES), bench.upload(&[0f32; 4]));
        bench.copy_slowly(to, from, &free);
        let _blocked = bench.block(&stuck);
        follower.join(&stuck).unwrap();
        run_all_that_can();
        assert!(bench.is_busy(&stuck) && bench.is_busy(&follower));
        if let Some(waits) = stream_waits(&follower) {
            assert_eq!((waits, stream_waits(&free), bench.is_busy(&free)), (1, Some(0), false));
        }
    }

    #[test]
    fn the_simulated_driver_is_cuda_12_0() {
        let (_bench, mut version) = (Bench::new(), 0);
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().unwrap();
        assert!(version >= 12000);
        if function::<extern "C" fn()>("sim_faults").is_some() {
            let has = |name| function::<extern "C" fn()>(name).is_some();
            assert_eq!((version, has("cuCtxRecordEvent"), has("cuCtxWaitEvent")), (12000, false, false));
        }
    }
}
