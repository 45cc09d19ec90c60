//! A device with slow, blocked or captured work on it, and no tensor.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::{self, CUdeviceptr, CUstreamCaptureMode as Mode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtrMut, DriverError, LaunchConfig, PushKernelArg, result,
};

use crate::simulator;

pub const VALUES: [f32; 4] = [1., 2., 3., 4.];

pub const GLOBAL: Mode = Mode::CU_STREAM_CAPTURE_MODE_GLOBAL;
pub const THREAD_LOCAL: Mode = Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
pub const RELAXED: Mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// Holds the device for one test, and checks afterwards that nothing leaked or went wrong.
pub struct Bench {
    pub context: Arc<CudaContext>,
    pub other: Option<Arc<CudaContext>>,
    pub increment: CudaFunction,
    spin: CudaFunction,
    wait_for_flag: CudaFunction,
    rendezvous: CudaFunction,
    flags: Flags,
    uploads: OnceLock<Arc<CudaStream>>,
    spare_streams: Mutex<Vec<Arc<CudaStream>>>,
    allocations: Mutex<Vec<CUdeviceptr>>,
    streams: Mutex<Vec<Arc<CudaStream>>>,
    threads: Mutex<Vec<(mpsc::Sender<()>, JoinHandle<()>)>>,
    before: (i64, i64),
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    /// Loads the kernels and makes some streams now, because beside a blocked stream a load
    /// hangs, and so does about one in forty calls that make a stream.
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        crate::stacks::print_on_signal();
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let other = (CudaContext::device_count().unwrap() > 1).then(|| CudaContext::new(1).unwrap());
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module(include_str!("kernels.ptx").into()).unwrap();
        let function = |name| module.load_function(name).unwrap();
        Self {
            before: simulator::faults_and_live_objects(),
            spare_streams: Mutex::new((0..16).map(|_| new_stream(&context, StreamKind::NonBlocking)).collect()),
            context,
            other,
            increment: function("increment"),
            spin: function("spin"),
            wait_for_flag: function("wait_for_flag"),
            rendezvous: function("rendezvous"),
            flags: Flags::new(),
            uploads: OnceLock::new(),
            allocations: Mutex::default(),
            streams: Mutex::default(),
            threads: Mutex::default(),
            _turn: turn,
        }
    }

    /// Does not count what `set_up` leaves alive as leaked.
    pub fn keeping_for_good(&mut self, set_up: impl FnOnce(&Self)) {
        let (_, before) = simulator::faults_and_live_objects();
        set_up(self);
        self.before.1 += simulator::faults_and_live_objects().1 - before;
    }

    /// Runs `work` on a new thread, which then idles until the test ends: a thread that ended
    /// could first wait for its per-thread stream, and so hide a missing wait or feign a blocked host.
    pub fn on_another_thread<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        let ((answer, answered), (end, ended)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            answer.send(work()).unwrap();
            let _ = ended.recv();
        };
        // SAFETY: `work` is over by the time that it answers or its channel closes, and nothing can
        // panic between its start and that wait.
        let thread = unsafe { thread::Builder::new().spawn_unchecked(run) }.unwrap();
        let result = answered.recv();
        self.threads.lock().unwrap().push((end, thread));
        result.expect("the other thread panicked")
    }

    /// Runs a call of ours with another device current, or with none, and checks that it stays so.
    pub fn elsewhere<R>(&self, call: impl FnOnce() -> R) -> R {
        let other = self.other.as_ref().map(|other| other.cu_ctx());
        unsafe { result::ctx::set_current(other.unwrap_or(std::ptr::null_mut())) }.unwrap();
        let result = call();
        assert!(other.is_none() || result::ctx::get_current().unwrap() == other, "the current device changed");
        self.context.bind_to_thread().unwrap();
        result
    }

    /// A non-blocking stream that cudarc does not track, like another framework's.
    pub fn stream(&self) -> Arc<CudaStream> {
        let spare = self.spare_streams.lock().unwrap().pop();
        self.keep(spare.unwrap_or_else(|| new_stream(&self.context, StreamKind::NonBlocking)))
    }

    /// The same, but one that the legacy stream is ordered with.
    pub fn blocking_stream(&self) -> Arc<CudaStream> {
        self.keep(new_stream(&self.context, StreamKind::Default))
    }

    fn keep(&self, stream: Arc<CudaStream>) -> Arc<CudaStream> {
        self.context.bind_to_thread().unwrap();
        self.streams.lock().unwrap().push(stream.clone());
        stream
    }

    pub fn destroy(&self, stream: Arc<CudaStream>) {
        self.context.bind_to_thread().unwrap();
        self.streams.lock().unwrap().retain(|kept| *kept != stream);
        unsafe { result::stream::destroy(stream.cu_stream()) }.unwrap();
    }

    /// Keeps `stream` busy for 150 ms.
    pub fn stall(&self, stream: &CudaStream) {
        unsafe { stream.launch_builder(&self.spin).launch(threads(1)) }.unwrap();
    }

    /// Queues the addition of one to each of four floats.
    pub fn add_one(&self, address: CUdeviceptr, stream: &CudaStream) {
        unsafe { stream.launch_builder(&self.increment).arg(&address).launch(threads(4)) }.unwrap();
    }

    /// Queues a kernel that does not end until the result is dropped.
    pub fn block(&self, stream: &CudaStream) -> Blocked<'_> {
        let flag = self.flags.take();
        unsafe { stream.launch_builder(&self.wait_for_flag).arg(&address(flag)).launch(threads(1)) }.unwrap();
        Blocked(flag)
    }

    /// Two kernels, each of which ends only once the other has started, as two NCCL ranks' do.
    pub fn rendezvous(&self) -> [Rank<'_>; 2] {
        let (first, second) = (self.flags.take(), self.flags.take());
        [(first, second), (second, first)].map(|(mine, theirs)| Rank { kernel: &self.rendezvous, mine, theirs })
    }

    /// Whether a rank has given up on its peer since this was last asked.
    pub fn take_missed_rendezvous(&self) -> bool {
        let take = |flag: &&AtomicU32| flag.compare_exchange(GAVE_UP, SET, Ordering::SeqCst, Ordering::SeqCst).is_ok();
        self.flags.all().iter().filter(take).count() > 0
    }

    /// Captures what `work` queues on `stream`. The error is that of beginning or ending the capture.
    pub fn capture(&self, stream: &CudaStream, mode: Mode, work: impl FnOnce()) -> Result<Graph<'_>, DriverError> {
        self.context.bind_to_thread()?;
        unsafe { result::stream::begin_capture(stream.cu_stream(), mode) }?;
        // A capture that a panic left open would fail every later test.
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        unsafe { result::ctx::set_current(self.context.cu_ctx()) }?;
        let graph = unsafe { result::stream::end_capture(stream.cu_stream()) };
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
        let graph = graph?;
        let as_torch_does = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let executable = unsafe { result::graph::instantiate(graph, as_torch_does) };
        unsafe { result::graph::destroy(graph) }?;
        Ok(Graph { bench: self, executable: executable? })
    }

    /// Whether work is pending on `stream`. No capture may be under way on it.
    pub fn is_busy(&self, stream: &CudaStream) -> bool {
        self.context.bind_to_thread().unwrap();
        match in_mode(RELAXED, || unsafe { sys::cuStreamQuery(stream.cu_stream()) }) {
            sys::CUresult::CUDA_SUCCESS => false,
            sys::CUresult::CUDA_ERROR_NOT_READY => true,
            code => panic!("cuStreamQuery failed with {code:?}"),
        }
    }

    /// Device memory that holds `values` now, until the test ends.
    pub fn upload<T>(&self, values: &[T]) -> CUdeviceptr {
        let stream = self.uploads.get_or_init(|| self.stream());
        self.context.bind_to_thread().unwrap();
        let address = unsafe { result::malloc_sync(size_of_val(values).max(1)) }.unwrap();
        unsafe { result::memcpy_htod_async(address, values, stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
        self.allocations.lock().unwrap().push(address);
        address
    }

    /// Queues a copy of four floats behind a slow kernel.
    pub fn copy_slowly(&self, to: CUdeviceptr, from: CUdeviceptr, stream: &CudaStream) {
        self.stall(stream);
        unsafe { result::memcpy_dtod_async(to, from, 16, stream.cu_stream()) }.unwrap();
    }

    /// Zeroes four floats as soon as `stream` allows, and waits for that.
    pub fn overwrite(&self, address: CUdeviceptr, stream: &CudaStream) {
        self.context.bind_to_thread().unwrap();
        unsafe { result::memset_d8_async(address, 0, 16, stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
    }

    /// Four floats, as work on `stream` finds them.
    pub fn read(&self, address: CUdeviceptr, stream: &CudaStream) -> [f32; 4] {
        let mut values = [0f32; 4];
        self.context.bind_to_thread().unwrap();
        unsafe { result::memcpy_dtoh_async(&mut values, address, stream.cu_stream()) }.unwrap();
        stream.synchronize().unwrap();
        values
    }

    /// A slice that will hold `VALUES` once slow work on `stream` is done.
    pub fn pending_slice(&self, stream: &Arc<CudaStream>) -> CudaSlice<f32> {
        let (values, mut slice) = (self.upload(&VALUES), stream.alloc_zeros(4).unwrap());
        stream.synchronize().unwrap();
        let (address, written) = slice.device_ptr_mut(stream);
        self.copy_slowly(address, values, stream);
        drop(written);
        slice
    }

    /// Gives a wrongly early release the time to happen.
    pub fn pause(&self) {
        thread::sleep(std::time::Duration::from_millis(25));
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        if thread::panicking() {
            self.flags.all().iter().for_each(|flag| flag.store(SET, Ordering::SeqCst));
            return;
        }
        self.context.synchronize().unwrap();
        for (end, thread) in self.threads.get_mut().unwrap().drain(..) {
            drop(end);
            thread.join().unwrap();
        }
        let gave_up = self.take_missed_rendezvous();
        unsafe { result::free_host(self.flags.address as *mut _) }.unwrap();
        for address in self.allocations.get_mut().unwrap().drain(..) {
            unsafe { result::free_sync(address) }.unwrap();
        }
        for stream in self.streams.get_mut().unwrap().iter().chain(&*self.spare_streams.get_mut().unwrap()) {
            unsafe { result::stream::destroy(stream.cu_stream()) }.unwrap();
        }
        assert!(!gave_up, "a rank never met its peer");
        assert_eq!(simulator::faults_and_live_objects(), self.before, "driver faults, live objects");
    }
}

fn new_stream(context: &Arc<CudaContext>, kind: StreamKind) -> Arc<CudaStream> {
    context.bind_to_thread().unwrap();
    unsafe { context.wrap_borrowed_stream(result::stream::create(kind).unwrap()) }
}

fn threads(count: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (count, 1, 1), shared_mem_bytes: 0 }
}

/// The values of a flag, as in kernels.ptx.
const SET: u32 = 1;
const GAVE_UP: u32 = 2;

/// Words of pinned memory, which the host and the kernels both see. Each is used once.
struct Flags {
    address: usize,
    taken: AtomicUsize,
}

impl Flags {
    const COUNT: usize = 1024;

    fn new() -> Self {
        let flags = unsafe { result::malloc_host(Self::COUNT * size_of::<u32>(), 0) }.unwrap().cast::<u32>();
        unsafe { flags.write_bytes(0, Self::COUNT) };
        Self { address: flags as usize, taken: AtomicUsize::new(0) }
    }

    fn all(&self) -> &[AtomicU32] {
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU32, Self::COUNT) }
    }

    fn take(&self) -> &AtomicU32 {
        &self.all()[self.taken.fetch_add(1, Ordering::Relaxed)]
    }
}

fn address(flag: &AtomicU32) -> CUdeviceptr {
    flag.as_ptr() as CUdeviceptr
}

/// Lets its kernel end when dropped, and fails the test if the kernel had to give up before that.
#[must_use = "the stream is only blocked until this is dropped"]
pub struct Blocked<'a>(&'a AtomicU32);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        let gave_up = self.0.swap(SET, Ordering::SeqCst) == GAVE_UP;
        assert!(!gave_up || thread::panicking(), "the host waited for a blocked stream");
    }
}

/// One side of a rendezvous. If it never meets its peer, the test fails when the bench is dropped.
#[must_use = "its peer waits for it"]
pub struct Rank<'a> {
    kernel: &'a CudaFunction,
    mine: &'a AtomicU32,
    theirs: &'a AtomicU32,
}

impl Rank<'_> {
    pub fn launch(self, stream: &CudaStream) {
        let (mine, theirs) = (address(self.mine), address(self.theirs));
        unsafe { stream.launch_builder(self.kernel).arg(&mine).arg(&theirs).launch(threads(1)) }.unwrap();
    }
}

/// Captured work. Each launch first frees any memory that the last one left allocated.
pub struct Graph<'a> {
    bench: &'a Bench,
    executable: sys::CUgraphExec,
}

impl Graph<'_> {
    pub fn launch(&self, stream: &CudaStream) {
        self.bench.context.bind_to_thread().unwrap();
        unsafe { result::graph::launch(self.executable, stream.cu_stream()) }.unwrap();
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        self.bench.context.record_err(unsafe { result::graph::exec_destroy(self.executable) });
    }
}

/// Runs `work` with this thread in `mode`, which says whose captures forbid its unsafe calls.
pub fn in_mode<R>(mut mode: Mode, work: impl FnOnce() -> R) -> R {
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
    let result = work();
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().unwrap();
    result
}

/// If `work` allocates or frees on the per-thread stream, it must wait for that stream, or the thread's exit hangs.
pub fn on_a_thread_that_ends<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}
