//! Times dlbridge's permuted copies beside hptt and strided-perm, and checks that all three agree.
//!
//! In this folder, with cmake and a C++ compiler that has OpenMP:
//!
//! ```text
//! cargo run --release -- [seed] [number of cases]
//! ```

mod cases;
mod peers;

use std::hint::black_box;
use std::time::{Duration, Instant};

use dlbridge::DlTensor;
use fastrand::Rng;

use crate::cases::Case;
use crate::peers::{Peers, Value};

/// The whole list is gone through this many times, so that a busy spell cannot spoil all of a case's turns.
const PASSES: usize = 6;
/// Noise can decide a close case, so all of its contenders get this many more turns.
const PASSES_IF_CLOSE: usize = 18;
/// A contender's turn repeats the copy for this long, and at least twice.
const TURN: Duration = Duration::from_millis(12);
/// The wait before a turn, in which the threads of the last contender stop spinning.
const PAUSE: Duration = Duration::from_millis(10);

/// The best time of each contender, in seconds.
struct Times {
    ours: f64,
    /// dlbridge's copy of the same bytes with no change of order.
    dense: f64,
    hptt: Option<f64>,
    strided_perm: f64,
}

impl Times {
    const NONE_YET: Self = Self { ours: f64::INFINITY, dense: f64::INFINITY, hptt: None, strided_perm: f64::INFINITY };

    fn faster_peer(&self) -> f64 {
        self.hptt.map_or(self.strided_perm, |hptt| hptt.min(self.strided_perm))
    }

    fn speedup(&self) -> f64 {
        self.faster_peer() / self.ours
    }
}

/// Lowers `best` to the quickest of one turn's copies. Each includes allocating and freeing the result.
fn turn<R>(best: &mut f64, copy: impl Fn() -> R) {
    std::thread::sleep(PAUSE);
    let (start, mut copies) = (Instant::now(), 0);
    while copies < 2 || start.elapsed() < TURN {
        let before = Instant::now();
        drop(black_box(copy()));
        *best = best.min(before.elapsed().as_secs_f64());
        copies += 1;
    }
}

/// Random values, enough for any case.
fn pool<T: Value>() -> DlTensor {
    let mut rng = Rng::with_seed(0);
    let len = *cases::BYTES.end() as usize / size_of::<T>();
    DlTensor::from((0..len).map(|_| T::from_random(rng.u32(..))).collect::<Vec<T>>())
}

/// Gives each contender one turn at a case, whose source is the start of `pool`.
fn measure<T: Value>(case: &Case, pool: &DlTensor, peers: &Peers, check: bool, times: &mut Times) {
    let (shape, strides) = case.permuted();
    let permuted = pool.clone().with_strides(&shape, &strides, 0).unwrap();
    let dense = pool.clone().with_strides(&[case.len()], &[1], 0).unwrap();
    let source = dense.as_slice::<T>().unwrap();
    if check {
        let copy = permuted.copy().unwrap();
        let ours = copy.as_slice::<T>().unwrap();
        assert!(peers.strided_perm(case, source).values() == ours, "strided-perm disagrees on {case}");
        assert!(peers.hptt(case, source).is_none_or(|theirs| theirs.values() == ours), "hptt disagrees on {case}");
    }
    turn(&mut times.ours, || permuted.copy().unwrap());
    if T::HPTT.is_some() {
        turn(times.hptt.get_or_insert(f64::INFINITY), || peers.hptt(case, source));
    }
    turn(&mut times.strided_perm, || peers.strided_perm(case, source));
    turn(&mut times.dense, || dense.copy().unwrap());
}

/// Prints the geometric means and the worst case of the results that `belongs` picks.
fn summarise(name: &str, results: &[(Case, Times)], belongs: impl Fn(&Case) -> bool) {
    let picked: Vec<_> = results.iter().filter(|(case, _)| belongs(case)).collect();
    let Some((case, worst)) = picked.iter().min_by(|a, b| a.1.speedup().total_cmp(&b.1.speedup())) else { return };
    let mean = |ratio: fn(&Times) -> f64| {
        (picked.iter().map(|(_, times)| ratio(times).ln()).sum::<f64>() / picked.len() as f64).exp()
    };
    let (speedup, over_dense) = (mean(Times::speedup), mean(|times| times.ours / times.dense));
    println!("{name:<12} {:>5} {speedup:>6.2}x {over_dense:>9.2}x {:>6.2}x  {case}", picked.len(), worst.speedup());
}

fn main() {
    let argument = |position, default| {
        std::env::args().nth(position).map_or(default, |text| text.parse().expect("usage: [seed] [number of cases]"))
    };
    let (seed, count) = (argument(1, 105), argument(2, 120));
    let (mut rng, peers) = (Rng::with_seed(seed), Peers::new());
    let mut results: Vec<_> = (0..count).map(|_| (Case::random(&mut rng), Times::NONE_YET)).collect();
    let pools = [pool::<u8>(), pool::<u16>(), pool::<f32>(), pool::<f64>()];
    let mut is_close = vec![true; results.len()];
    for pass in 1..=PASSES + PASSES_IF_CLOSE {
        eprintln!("pass {pass} of {}", PASSES + PASSES_IF_CLOSE);
        if pass == PASSES + 1 {
            is_close = results.iter().map(|(_, times)| times.speedup() < 1.2).collect();
        }
        for ((case, times), _) in results.iter_mut().zip(&is_close).filter(|&(_, &is_close)| is_close) {
            let kind = case.width.ilog2() as usize;
            let measure = [measure::<u8>, measure::<u16>, measure::<f32>, measure::<f64>][kind];
            measure(case, &pools[kind], &peers, pass == 1, times);
        }
    }

    println!("Seed {seed}, {} threads. Times are in ms, and the speedup is over the faster peer.\n", peers.threads);
    println!("    MB    dense dlbridge     hptt strided-perm speedup  case");
    for (case, times) in &results {
        let [dense, ours, hptt, strided_perm] =
            [Some(times.dense), Some(times.ours), times.hptt, Some(times.strided_perm)]
                .map(|time| time.map_or("-".into(), |seconds| format!("{:.3}", seconds * 1e3)));
        let (megabytes, speedup) = (case.bytes() as f64 / 1e6, times.speedup());
        println!("{megabytes:>6.1} {dense:>8} {ours:>8} {hptt:>8} {strided_perm:>12} {speedup:>6.2}x  {case}");
    }

    println!("\n             cases    mean ours/dense   worst");
    for width in [1, 2, 4, 8] {
        summarise(&format!("{width}-byte"), &results, |case| case.width == width);
    }
    summarise("under 20 MB", &results, |case| case.bytes() < 20_000_000);
    summarise("from 20 MB", &results, |case| case.bytes() >= 20_000_000);
    summarise("all", &results, |_| true);
}
