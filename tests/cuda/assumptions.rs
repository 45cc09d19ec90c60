//! What the crate assumes of the driver, with no tensor involved.
//!
//! These hold the simulator to a real driver, and tell a fault of ours from a wrong assumption.

use std::thread;

use cudarc::driver::sys::CUresult::{
    CUDA_ERROR_CAPTURED_EVENT as CAPTURED_EVENT, CUDA_ERROR_INVALID_VALUE as INVALID_VALUE,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED as INVALIDATED,
    CUDA_ERROR_STREAM_CAPTURE_ISOLATION as ISOLATION, CUDA_ERROR_STREAM_CAPTURE_UNJOINED as UNJOINED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED as UNSUPPORTED, CUDA_SUCCESS as OK,
};
use cudarc::driver::sys::{
    self, CUdeviceptr, CUpointer_attribute, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus,
};
use cudarc::driver::{CudaEvent, CudaStream, DriverError, result};

use crate::device::{Bench, GLOBAL, RELAXED, THREAD_LOCAL, VALUES, in_mode, on_a_thread_that_ends};

/// Memory that will hold `VALUES` once slow work on `stream` is done.
fn pending(bench: &Bench, stream: &CudaStream) -> CUdeviceptr {
    let (values, address) = (bench.upload(&VALUES), bench.upload(&[0f32; 4]));
    bench.copy_slowly(address, values, stream);
    address
}

fn read_after(bench: &Bench, event: &CudaEvent, address: CUdeviceptr) -> [f32; 4] {
    let reader = bench.stream();
    reader.wait(event).unwrap();
    bench.read(address, &reader)
}

fn legacy_event(bench: &Bench) -> CudaEvent {
    bench.context.default_stream().record_event(None).unwrap()
}

/// Room for four floats, from the device's pool.
fn allocate(stream: &CudaStream) -> CUdeviceptr {
    unsafe { result::malloc_async(stream.cu_stream(), 16) }.unwrap()
}

fn free(address: CUdeviceptr, stream: &CudaStream) -> Result<(), DriverError> {
    unsafe { result::free_async(address, stream.cu_stream()) }
}

fn copy(to: CUdeviceptr, from: CUdeviceptr, stream: &CudaStream) {
    unsafe { sys::cuMemcpyAsync(to, from, 16, stream.cu_stream()) }.result().unwrap();
}

fn code<T>(result: Result<T, DriverError>) -> CUresult {
    result.err().map_or(OK, |error| error.0)
}

// Streams and events.

#[test]
fn a_missing_wait_gives_a_wrong_value() {
    let bench = Bench::new();
    assert_eq!(bench.read(pending(&bench, &bench.stream()), &bench.stream()), [0.; 4]);
}

#[test]
fn a_wait_outlasts_its_event_being_recorded_again_and_destroyed() {
    let bench = Bench::new();
    let (writer, reader, idle) = (bench.stream(), bench.stream(), bench.stream());
    let address = pending(&bench, &writer);
    let event = writer.record_event(None).unwrap();
    reader.wait(&event).unwrap();
    event.record(&idle).unwrap();
    drop(event);
    assert_eq!(bench.read(address, &reader), VALUES);
}

#[test]
fn a_wait_for_the_device_covers_a_destroyed_stream() {
    let bench = Bench::new();
    let writer = bench.stream();
    let address = pending(&bench, &writer);
    bench.destroy(writer);
    bench.context.synchronize().unwrap();
    assert_eq!(bench.read(address, &bench.stream()), VALUES);
}

#[test]
fn a_stream_of_any_device_can_wait_for_an_event_and_copy() {
    let bench = Bench::new();
    let writer = bench.stream();
    let address = pending(&bench, &writer);
    let (written, reader) = (writer.record_event(None).unwrap(), bench.other.as_ref().unwrap_or(&bench.context));
    let (reader, mut values) = (reader.default_stream(), [0f32; 4]);
    reader.wait(&written).unwrap();
    copy(values.as_mut_ptr() as CUdeviceptr, address, &reader);
    reader.synchronize().unwrap();
    assert_eq!(values, VALUES);
}

#[test]
fn a_legacy_event_covers_another_threads_stream() {
    let bench = Bench::new();
    let address = bench.on_another_thread(|| pending(&bench, &bench.context.per_thread_stream()));
    assert_eq!(read_after(&bench, &legacy_event(&bench), address), VALUES);
}

#[test]
fn a_legacy_event_covers_the_stream_of_a_thread_that_has_ended() {
    let bench = Bench::new();
    let address = on_a_thread_that_ends(|| pending(&bench, &bench.context.per_thread_stream()));
    assert_eq!(read_after(&bench, &legacy_event(&bench), address), VALUES);
}

/// Without the first thread's wait, its exit hangs driver 580. So does the second's, were it to end here.
#[test]
fn pool_memory_of_a_thread_that_waited_and_ended_can_be_freed_by_another() {
    let bench = Bench::new();
    let (values, own) = (bench.upload(&VALUES), bench.context.per_thread_stream());
    let address = on_a_thread_that_ends(|| {
        bench.context.bind_to_thread().unwrap();
        let address = allocate(&own);
        bench.copy_slowly(address, values, &own);
        own.synchronize().unwrap();
        address
    });
    let (written, kept) = (legacy_event(&bench), bench.upload(&[0f32; 4]));
    bench.on_another_thread(|| {
        own.wait(&written).unwrap();
        copy(kept, address, &own);
        free(address, &own).unwrap();
    });
    assert_eq!(read_after(&bench, &legacy_event(&bench), kept), VALUES);
}

#[test]
fn a_thread_can_end_with_pool_memory_and_work_pending_on_a_stream_that_is_not_its_own() {
    let bench = Bench::new();
    let (values, stream) = (bench.upload(&VALUES), bench.stream());
    let address = on_a_thread_that_ends(|| {
        bench.context.bind_to_thread().unwrap();
        let address = allocate(&stream);
        bench.copy_slowly(address, values, &stream);
        address
    });
    assert_eq!(read_after(&bench, &stream.record_event(None).unwrap(), address), VALUES);
    free(address, &stream).unwrap();
}

#[test]
fn a_deleter_can_wait_for_its_stream_while_another_thread_keeps_waiting_for_the_device() {
    let bench = Bench::new();
    let (busy, deleters) = (bench.stream(), bench.stream());
    let addresses = [(); 64].map(|()| bench.upload(&VALUES));
    bench.stall(&busy);
    thread::scope(|scope| {
        let deleter = scope.spawn(|| addresses.iter().for_each(|&address| bench.overwrite(address, &deleters)));
        while !deleter.is_finished() {
            bench.context.synchronize().unwrap();
            thread::yield_now();
        }
    });
    assert_eq!(addresses.map(|address| bench.read(address, &busy)), [[0.; 4]; 64]);
}

#[test]
fn the_driver_says_where_memory_is_and_whose_a_stream_is() {
    let bench = Bench::new();
    let ask = |address| {
        let attributes = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        attributes.map(|attribute| {
            let mut value = 0u64;
            unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), attribute, address) }.result().map(|()| value)
        })
    };
    let (stream, pinned) = (bench.stream(), unsafe { result::malloc_host(16, 0) }.unwrap());
    let managed = unsafe { result::malloc_managed(16, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) }.unwrap();
    let found = [bench.upload(&VALUES), pinned as CUdeviceptr, managed].map(|address| bench.elsewhere(|| ask(address)));
    assert_eq!(found, [[0, 2, 0], [0, 1, 0], [0, 2, 1]].map(|answers| answers.map(Ok)));
    assert_eq!(code(ask(VALUES.as_ptr() as CUdeviceptr)[1]), INVALID_VALUE);
    unsafe { result::free_host(pinned).and(result::free_sync(managed)) }.unwrap();

    let (mut context, mut flags, mut device) = (std::ptr::null_mut(), 0, -1);
    unsafe { sys::cuStreamGetCtx(stream.cu_stream(), &mut context) }.result().unwrap();
    unsafe { sys::cuStreamGetFlags(stream.cu_stream(), &mut flags) }.result().unwrap();
    unsafe { sys::cuCtxGetDevice(&mut device) }.result().unwrap();
    assert_eq!((context, flags, device), (bench.context.cu_ctx(), 1, 0));
}

// Kernels that wait.

#[test]
fn other_streams_go_on_beside_a_blocked_one() {
    let bench = Bench::new();
    let (stuck, first, second) = (bench.stream(), bench.stream(), bench.stream());
    let blocked = bench.block(&stuck);
    let (values, address) = (bench.upload(&VALUES), allocate(&first));
    copy(address, values, &first);
    second.join(&first).unwrap();
    assert_eq!(bench.read(address, &second), VALUES);
    free(address, &second).unwrap();
    second.synchronize().unwrap();
    assert!(bench.is_busy(&stuck));
    drop(blocked);
}

#[test]
fn another_thread_can_end_a_blocked_kernel_that_the_host_waits_for() {
    let bench = Bench::new();
    let (stream, address) = (bench.stream(), bench.upload(&VALUES));
    let blocked = bench.block(&stream);
    bench.add_one(address, &stream);
    assert_eq!(bench.read(address, &bench.stream()), VALUES);
    thread::scope(|scope| {
        scope.spawn(|| (bench.pause(), drop(blocked)));
        assert_eq!(bench.read(address, &stream), VALUES.map(|value| value + 1.));
    });
}

#[test]
fn loading_a_module_waits_for_the_device() {
    let bench = Bench::new();
    let stream = bench.stream();
    let address = pending(&bench, &stream);
    let _module = bench.context.load_module(include_str!("kernels.ptx").into()).unwrap();
    assert_eq!(bench.read(address, &bench.stream()), VALUES);
}

#[test]
fn two_ranks_end_once_both_have_started() {
    let bench = Bench::new();
    let ([first, second], [a, b]) = ([bench.stream(), bench.stream()], bench.rendezvous());
    a.launch(&first);
    bench.pause();
    assert!(bench.is_busy(&first));
    let address = pending(&bench, &second);
    b.launch(&second);
    assert_eq!(bench.read(address, &first), VALUES);
}

// Capture.

/// Who makes a call during a capture, and in which mode that thread is.
#[derive(Clone, Copy)]
enum Caller {
    Same(CUstreamCaptureMode),
    Other(CUstreamCaptureMode),
}
use Caller::{Other, Same};

/// The codes of a call that is made while `stream` captures, and of the capture's end.
const ALLOWED: (CUresult, CUresult) = (OK, OK);
const FORBIDDEN: (CUresult, CUresult) = (UNSUPPORTED, INVALIDATED);

fn during<T>(
    bench: &Bench,
    (stream, mode): (&CudaStream, CUstreamCaptureMode),
    caller: Caller,
    call: impl FnOnce() -> Result<T, DriverError> + Send,
) -> (CUresult, CUresult) {
    let (address, mut answer) = (bench.upload(&VALUES), OK);
    let call = |mode| {
        bench.context.bind_to_thread().unwrap();
        in_mode(mode, || code(call()))
    };
    let graph = bench.capture(stream, mode, || {
        bench.add_one(address, stream);
        answer = match caller {
            Same(mode) => call(mode),
            Other(mode) => bench.on_another_thread(|| call(mode)),
        };
    });
    if let Ok(graph) = &graph {
        graph.launch(stream);
        assert_eq!(bench.read(address, stream), VALUES.map(|value| value + 1.));
    }
    (answer, code(graph))
}

#[test]
fn a_fork_and_join_is_captured_and_replayed_in_order() {
    let bench = Bench::new();
    let (home, side) = (bench.stream(), bench.stream());
    let [a, b] = [VALUES, [0.; 4]].map(|values| bench.upload(&values));
    let work = || {
        bench.stall(&home);
        bench.add_one(a, &home);
        side.join(&home).unwrap();
        bench.copy_slowly(b, a, &side);
        home.join(&side).unwrap();
        bench.add_one(b, &home);
    };
    let graph = bench.capture(&home, GLOBAL, work).unwrap();
    assert_eq!([a, b].map(|address| bench.read(address, &home)), [VALUES, [0.; 4]]);
    for added in [2., 3.] {
        graph.launch(&home);
        assert_eq!(bench.read(b, &home), VALUES.map(|value| value + added));
    }
}

#[test]
fn a_fork_with_work_on_it_must_be_joined() {
    let bench = Bench::new();
    let (home, side, address) = (bench.stream(), bench.stream(), bench.upload(&VALUES));
    let fork = || side.join(&home).map(|()| bench.add_one(address, &side));
    assert_eq!(during(&bench, (&home, GLOBAL), Same(GLOBAL), fork), (OK, UNJOINED));
    assert_eq!(during(&bench, (&home, GLOBAL), Same(GLOBAL), || side.join(&home)), ALLOWED);
}

#[test]
fn any_thread_can_order_other_streams_during_a_capture() {
    let bench = Bench::new();
    let (home, first, second) = (bench.stream(), bench.stream(), bench.stream());
    for caller in [Same(GLOBAL), Other(GLOBAL)] {
        let address = pending(&bench, &first);
        assert_eq!(during(&bench, (&home, GLOBAL), caller, || second.join(&first)), ALLOWED);
        assert_eq!(bench.read(address, &second), VALUES);
    }
}

#[test]
fn the_modes_decide_who_may_query_an_event_during_a_capture() {
    let bench = Bench::new();
    let (home, event) = (bench.stream(), bench.stream().record_event(None).unwrap());
    event.synchronize().unwrap();
    let callers = [Same(GLOBAL), Same(THREAD_LOCAL), Same(RELAXED), Other(GLOBAL), Other(THREAD_LOCAL), Other(RELAXED)];
    let query = |mode| callers.map(|caller| during(&bench, (&home, mode), caller, || event.try_is_complete()));
    assert_eq!(query(GLOBAL), [FORBIDDEN, FORBIDDEN, ALLOWED, FORBIDDEN, ALLOWED, ALLOWED]);
    assert_eq!(query(THREAD_LOCAL), [FORBIDDEN, FORBIDDEN, ALLOWED, ALLOWED, ALLOWED, ALLOWED]);
    assert_eq!(query(RELAXED), [ALLOWED; 6]);
}

#[test]
fn no_mode_lets_the_host_wait_for_captured_work() {
    let bench = Bench::new();
    let home = bench.stream();
    let query = || home.record_event(None)?.try_is_complete();
    assert_eq!(during(&bench, (&home, RELAXED), Other(RELAXED), query), (CAPTURED_EVENT, INVALIDATED));
    assert_eq!(during(&bench, (&home, RELAXED), Other(RELAXED), || home.synchronize()), FORBIDDEN);
}

#[test]
fn no_mode_lets_another_thread_wait_for_the_device_during_a_capture() {
    let bench = Bench::new();
    let home = bench.stream();
    for mode in [GLOBAL, RELAXED] {
        assert_eq!(during(&bench, (&home, mode), Other(mode), || bench.context.synchronize()), FORBIDDEN);
    }
}

#[test]
fn freeing_older_memory_on_another_stream_during_a_capture_takes_the_relaxed_mode() {
    let bench = Bench::new();
    let (home, side) = (bench.stream(), bench.stream());
    for caller in [Same, Other] {
        let address = allocate(&side);
        assert_eq!(during(&bench, (&home, GLOBAL), caller(GLOBAL), || free(address, &side)), FORBIDDEN);
        assert_eq!(during(&bench, (&home, GLOBAL), caller(RELAXED), || free(address, &side)), ALLOWED);
    }
}

#[test]
fn older_memory_cannot_be_freed_on_a_capturing_stream() {
    let bench = Bench::new();
    let home = bench.stream();
    let address = allocate(&home);
    for caller in [Same(GLOBAL), Same(RELAXED), Other(RELAXED)] {
        assert_eq!(during(&bench, (&home, GLOBAL), caller, || free(address, &home)), (INVALID_VALUE, OK));
    }
    free(address, &home).unwrap();
}

#[test]
fn memory_that_is_allocated_in_a_capture_belongs_to_each_launch() {
    let bench = Bench::new();
    let (home, values, mut output) = (bench.stream(), bench.upload(&VALUES), 0);
    let work = || {
        let scratch = allocate(&home);
        output = allocate(&home);
        copy(scratch, values, &home);
        bench.add_one(scratch, &home);
        copy(output, scratch, &home);
        free(scratch, &home).unwrap();
    };
    let graph = bench.capture(&home, GLOBAL, work).unwrap();
    for added in [1., 2.] {
        graph.launch(&home);
        assert_eq!(bench.read(output, &home), VALUES.map(|value| value + added));
        bench.add_one(values, &home);
    }
    free(output, &home).unwrap();
}

#[test]
fn the_legacy_stream_is_usable_unless_a_blocking_stream_captures() {
    let bench = Bench::new();
    let record = || bench.context.default_stream().record_event(None);
    for caller in [Same(GLOBAL), Other(GLOBAL)] {
        assert_eq!(during(&bench, (&bench.stream(), GLOBAL), caller, record), ALLOWED);
        assert_eq!(during(&bench, (&bench.blocking_stream(), GLOBAL), caller, record), (IMPLICIT, INVALIDATED));
    }
}

#[test]
fn asking_whether_the_legacy_stream_captures_spoils_no_capture() {
    let bench = Bench::new();
    let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let ask = || bench.context.default_stream().capture_status().map(|status| assert_eq!(status, none));
    assert_eq!(during(&bench, (&bench.stream(), GLOBAL), Other(GLOBAL), ask), ALLOWED);
    assert_eq!(during(&bench, (&bench.blocking_stream(), GLOBAL), Other(GLOBAL), ask), (IMPLICIT, OK));
}

#[test]
fn a_capturing_stream_may_be_asked_for_its_context_but_not_for_its_flags() {
    let bench = Bench::new();
    let home = bench.stream();
    let context = |of: &CudaStream| unsafe { sys::cuStreamGetCtx(of.cu_stream(), &mut std::ptr::null_mut()) }.result();
    let flags = || unsafe { sys::cuStreamGetFlags(home.cu_stream(), &mut 0) }.result();
    assert_eq!(during(&bench, (&home, GLOBAL), Same(GLOBAL), || context(&home)), ALLOWED);
    assert_eq!(during(&bench, (&home, GLOBAL), Same(RELAXED), flags), FORBIDDEN);
    let legacy = || context(&bench.context.default_stream());
    assert_eq!(during(&bench, (&bench.blocking_stream(), GLOBAL), Other(RELAXED), legacy), (IMPLICIT, INVALIDATED));
}

#[test]
fn an_event_is_of_no_use_after_its_capture_has_ended() {
    let bench = Bench::new();
    let (home, event) = (bench.stream(), bench.context.new_event(None).unwrap());
    assert_eq!(during(&bench, (&home, GLOBAL), Same(GLOBAL), || event.record(&home)), ALLOWED);
    assert_eq!([code(event.try_is_complete()), code(home.wait(&event))], [INVALID_VALUE; 2]);
    assert_eq!(during(&bench, (&home, GLOBAL), Same(GLOBAL), || home.wait(&event)), (INVALID_VALUE, INVALIDATED));
    assert_eq!(code(event.record(&home).and_then(|()| event.synchronize())), OK);
}

#[test]
fn a_capturing_stream_cannot_wait_for_an_event_from_outside() {
    let bench = Bench::new();
    let (home, side) = (bench.stream(), bench.stream());
    bench.stall(&side);
    let event = side.record_event(None).unwrap();
    assert_eq!(during(&bench, (&home, GLOBAL), Same(RELAXED), || home.wait(&event)), (ISOLATION, INVALIDATED));
    event.synchronize().unwrap();
    assert_eq!(during(&bench, (&home, GLOBAL), Same(RELAXED), || home.wait(&event)), (ISOLATION, INVALIDATED));
}

#[test]
fn a_module_can_be_loaded_during_a_capture() {
    let bench = Bench::new();
    let home = bench.stream();
    for caller in [Same(GLOBAL), Other(GLOBAL)] {
        let mut kept = None;
        let load = || {
            let module = kept.insert(bench.context.load_module(include_str!("kernels.ptx").into())?);
            module.load_function("increment")
        };
        assert_eq!(during(&bench, (&home, GLOBAL), caller, load), ALLOWED);
    }
}
