//! The thread limit of copies. It is process-wide, so each scenario runs in a subprocess.
#![cfg(target_os = "linux")]

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use dlbridge::{DlTensor, Error, set_copy_threads};

/// Runs `scenario` alone in a new process, once with each set of variables.
fn run_isolated(test: &str, environments: &[&[(&str, &str)]], scenario: fn()) {
    if std::env::var_os("DLBRIDGE_ISOLATED").is_some() {
        return scenario();
    }
    for &variables in environments {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([test, "--exact", "--test-threads=1"]).env("DLBRIDGE_ISOLATED", "1");
        command.env_remove("RAYON_NUM_THREADS").env_remove("OMP_NUM_THREADS").envs(variables.iter().copied());
        let output = command.output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{variables:?}: {report}");
    }
}

/// A tensor whose copy is large enough for 24 threads.
fn create_transposed_tensor() -> DlTensor {
    DlTensor::from(Vec::from_iter(0..901 * 907u64)).with_strides(&[907, 901], &[1, 907], 0).unwrap()
}

fn is_copy_correct(tensor: &DlTensor) -> bool {
    let copy = tensor.to_vec::<u64>().unwrap();
    copy.chunks(901).zip(0..).all(|(row, i)| row.iter().copied().eq((i..901 * 907).step_by(907)))
}

fn count_threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// Runs `work`, and returns the maximum number of threads that it added.
fn count_spawned_threads(work: impl Fn()) -> usize {
    let before = count_threads();
    // Idle workers exit, so on a busy machine a single count could miss them.
    let count = |_| {
        work();
        count_threads().saturating_sub(before)
    };
    (0..4).map(count).max().unwrap()
}

fn count_copy_workers() -> usize {
    let tensor = create_transposed_tensor();
    let worker_count = count_spawned_threads(|| drop(tensor.copy().unwrap()));
    assert!(is_copy_correct(&tensor));
    worker_count
}

fn get_default_worker_count() -> usize {
    std::thread::available_parallelism().unwrap().get().min(8) - 1
}

#[test]
fn environment_limits_threads() {
    let environments: [&[_]; 5] = [
        &[("RAYON_NUM_THREADS", "1")],
        &[("OMP_NUM_THREADS", "1")],
        &[("OMP_NUM_THREADS", "1,4"), ("RAYON_NUM_THREADS", "4")],
        &[("OMP_NUM_THREADS", "4"), ("RAYON_NUM_THREADS", "1")],
        &[("OMP_NUM_THREADS", "1"), ("RAYON_NUM_THREADS", "invalid")],
    ];
    run_isolated("environment_limits_threads", &environments, || assert_eq!(count_copy_workers(), 0));
}

#[test]
fn invalid_or_large_limit_keeps_default() {
    let environments: [&[_]; 3] =
        [&[], &[("RAYON_NUM_THREADS", "0"), ("OMP_NUM_THREADS", "many")], &[("OMP_NUM_THREADS", "4096")]];
    run_isolated("invalid_or_large_limit_keeps_default", &environments, || {
        assert_eq!(count_copy_workers(), get_default_worker_count());
    });
}

#[test]
fn explicit_limit_overrides_environment() {
    run_isolated("explicit_limit_overrides_environment", &[&[("OMP_NUM_THREADS", "1")]], || {
        set_copy_threads(5);
        assert_eq!(count_copy_workers(), 4);
    });
}

#[test]
fn limit_of_zero_restores_default() {
    run_isolated("limit_of_zero_restores_default", &[&[("OMP_NUM_THREADS", "1")]], || {
        set_copy_threads(5);
        set_copy_threads(0);
        assert_eq!(count_copy_workers(), 0);
    });
}

#[test]
fn limit_of_one_spawns_no_thread() {
    run_isolated("limit_of_one_spawns_no_thread", &[&[]], || {
        set_copy_threads(1);
        assert_eq!(count_copy_workers(), 0);
    });
}

#[test]
fn copy_survives_spawn_failure() {
    // No system can allocate a stack of an exabyte.
    run_isolated("copy_survives_spawn_failure", &[&[("RUST_MIN_STACK", "1000000000000000000")]], || {
        set_copy_threads(4);
        assert_eq!(count_copy_workers(), 0);
    });
}

#[test]
fn concurrent_copies_share_workers() {
    run_isolated("concurrent_copies_share_workers", &[&[]], || {
        let tensor = create_transposed_tensor();
        let run_copies = |limit| {
            set_copy_threads(limit);
            assert!(is_copy_correct(&tensor));
            assert!(matches!(tensor.cast::<u16>(), Err(Error::OutOfRange(_))));
        };
        std::thread::scope(|scope| (0..6).for_each(|_| _ = scope.spawn(|| [usize::MAX, 3, 17, 9].map(run_copies))));
    });
}

/// Forks, and returns the result of `check` in the child.
fn check_in_child(check: impl Fn() -> bool) -> bool {
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).unwrap_or(false)));
        }
        libc::waitpid(child, &mut status, 0);
        status == 0
    }
}

#[test]
fn forked_child_rereads_environment() {
    run_isolated("forked_child_rereads_environment", &[&[]], || {
        assert_eq!(count_copy_workers(), get_default_worker_count());
        assert!(check_in_child(|| count_copy_workers() == get_default_worker_count()));
        assert!(check_in_child(|| {
            unsafe { std::env::set_var("OMP_NUM_THREADS", "1") };
            count_copy_workers() == 0
        }));
    });
}

#[test]
fn fork_during_copy() {
    run_isolated("fork_during_copy", &[&[]], || {
        set_copy_threads(12);
        let (tensor, stop) = (create_transposed_tensor(), AtomicBool::new(false));
        assert!(is_copy_correct(&tensor));
        let all_passed = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    tensor.copy().unwrap();
                }
            });
            let all_passed = (0..10).all(|_| check_in_child(|| is_copy_correct(&tensor)));
            stop.store(true, Ordering::Relaxed);
            all_passed
        });
        assert!(all_passed);
    });
}
