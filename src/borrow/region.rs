//! The bytes that a tensor occupies, and whether two tensors share one.

use std::ops::Range;

use smallvec::SmallVec;

use crate::layout::Layout;

/// A stride in bytes, and its highest multiplier.
type Term = (usize, usize);
type Terms = SmallVec<[Term; 8]>;

/// The most sums that one comparison tries. Two slices of one array need a few for each axis.
const MAX_SEARCH_STEPS: usize = 4096;

/// The bytes of a tensor: `start`, plus any allowed multiple of each stride.
///
/// Take a 4x6 array of bytes at address 0. Its second column is `1 + 6i` for `i` up to 3, and its
/// top right quarter is `3 + 6i + j` for `i` up to 1 and `j` up to 2. The two share a byte only if
/// `1 + 6i = 3 + 6i' + j` has a solution, which it has not.
pub(super) struct MemoryRegion {
    pub(super) start: usize,
    pub(super) end: usize,
    /// Smallest stride first. `None` if the region has every byte from `start` to `end`.
    terms: Option<Box<[Term]>>,
}

impl MemoryRegion {
    #[inline]
    pub(super) fn from_range(Range { start, end }: Range<usize>) -> Self {
        Self { start, end, terms: None }
    }

    #[inline]
    pub(super) fn from_layout(layout: &Layout) -> Self {
        let Range { start, end } = layout.address_range();
        Self { start, end, terms: if layout.is_contiguous() { None } else { compute_terms(layout) } }
    }

    /// False only if the two regions certainly share no byte.
    #[inline]
    pub(super) fn may_overlap(&self, other: &Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end) && self.may_share_byte(other)
    }

    /// Counting the multiples of `other` back from its last byte turns the equation into one sum.
    fn may_share_byte(&self, other: &Self) -> bool {
        let mut sorted = Terms::new();
        for term in self.iter_terms().chain(other.iter_terms()) {
            sorted.insert(sorted.partition_point(|&smaller| smaller < term), term);
        }
        let mut terms = Terms::new();
        sorted.into_iter().for_each(|term| push_term(&mut terms, term));
        can_sum_to(&terms, other.end - 1 - self.start, &mut { MAX_SEARCH_STEPS })
    }

    fn iter_terms(&self) -> impl Iterator<Item = Term> {
        let dense = self.terms.is_none().then(|| (1, self.end - self.start - 1));
        self.terms.iter().flatten().copied().chain(dense)
    }

    /// The sparsest stripes that cover this region, as `(period, width)`: each of its bytes is less
    /// than `width` past `start` plus a multiple of `period`. The second column above gives `(6, 1)`.
    /// `None` if the region has no periodic gaps.
    pub(super) fn find_stripes(&self) -> Option<(usize, usize)> {
        let terms = self.terms.as_deref()?;
        let split_at = |index| (compute_gcd(&terms[index..]), compute_max_sum(&terms[..index]) + 1);
        let candidates = (1..terms.len()).map(split_at).filter(|(period, width)| width < period);
        candidates.max_by_key(|(period, width)| period / width)
    }

    /// The width of the stripes with this `period` that cover the region.
    pub(super) fn compute_stripe_width(&self, period: usize) -> usize {
        let within_stripe = self.iter_terms().filter(|(stride, _)| !stride.is_multiple_of(period));
        within_stripe.map(|(stride, count)| stride * count).sum::<usize>() + 1
    }
}

fn compute_terms(layout: &Layout) -> Option<Box<[Term]>> {
    if layout.is_packed() {
        return None;
    }
    let element_size = layout.dtype.size();
    let mut terms = Terms::from_elem((1, element_size - 1), 1);
    for (extent, stride) in layout.sorted_axes() {
        push_term(&mut terms, (stride * element_size, extent - 1));
    }
    (terms.len() > 1).then(|| terms[..].into())
}

/// Appends a term whose stride is the largest so far, or merges it into the last if that leaves no gaps.
fn push_term(terms: &mut Terms, (stride, count): Term) {
    match terms.last_mut() {
        Some((unit, unit_count)) if stride.is_multiple_of(*unit) && stride / *unit <= *unit_count + 1 => {
            *unit_count += stride / *unit * count
        }
        _ => terms.push((stride, count)),
    }
}

fn compute_max_sum(terms: &[Term]) -> usize {
    terms.iter().map(|(stride, count)| stride * count).sum()
}

/// The greatest common divisor of the strides.
fn compute_gcd(terms: &[Term]) -> usize {
    fn gcd(a: usize, b: usize) -> usize {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    terms.iter().fold(0, |divisor, &(stride, _)| gcd(stride, divisor))
}

/// Whether multiples of the terms can sum to `target`. Also true once `remaining_steps` reaches zero.
fn can_sum_to(terms: &[Term], target: usize, remaining_steps: &mut usize) -> bool {
    let Some((&(stride, max_count), smaller)) = terms.split_last() else { return target == 0 };
    // The larger strides only produce multiples of their divisor, so the others must produce the remainder.
    if (0..terms.len()).any(|index| target % compute_gcd(&terms[index..]) > compute_max_sum(&terms[..index])) {
        return false;
    }
    let mut counts = target.saturating_sub(compute_max_sum(smaller)).div_ceil(stride)..=max_count.min(target / stride);
    counts.any(|count| {
        *remaining_steps = remaining_steps.saturating_sub(1);
        *remaining_steps == 0 || can_sum_to(smaller, target - count * stride, remaining_steps)
    })
}
