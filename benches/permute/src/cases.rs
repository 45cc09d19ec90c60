//! The seeded generator of cases.

use std::fmt;

use fastrand::Rng;

/// A row-major array of `shape`, to be copied with its axes in `order`.
pub struct Case {
    /// The bytes in an element.
    pub width: usize,
    pub shape: Vec<usize>,
    pub order: Vec<usize>,
}

pub const BYTES: std::ops::RangeInclusive<f64> = 2e6..=200e6;

impl Case {
    /// Half of the cases are float32. Ranks are uniform from 2 to 7, sizes are uniform on a log
    /// scale, and the order is any but the original one.
    pub fn random(rng: &mut Rng) -> Self {
        let width = [4, 4, 4, 1, 2, 8][rng.usize(..6)];
        let rank = rng.usize(2..=7);
        let elements = BYTES.start() * (BYTES.end() / BYTES.start()).powf(rng.f64()) / width as f64;
        // Real shapes are often round, and round strides are the ones that collide in a cache.
        let round = rng.u8(..4) == 0;
        let mut case = Self { width, shape: Vec::new(), order: (0..rank).collect() };
        while !BYTES.contains(&(case.bytes() as f64)) {
            let shares: Vec<f64> = (0..rank).map(|_| 0.05 + rng.f64()).collect();
            let extent = |share: &f64| {
                let bits = elements.log2() * share / shares.iter().sum::<f64>();
                (if round { bits.round() } else { bits }).exp2().round().max(2.) as usize
            };
            case.shape = shares.iter().map(extent).collect();
        }
        while case.order.is_sorted() {
            rng.shuffle(&mut case.order);
        }
        case
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.width
    }

    /// The shape of the copy, and the source's stride along each of its axes.
    pub fn permuted(&self) -> (Vec<usize>, Vec<isize>) {
        let strides = row_major(&self.shape);
        self.order.iter().map(|&axis| (self.shape[axis], strides[axis])).unzip()
    }
}

pub fn row_major(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-byte {:?} by {:?}", self.width, self.shape, self.order)
    }
}
