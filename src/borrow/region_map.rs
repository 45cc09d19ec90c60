//! An ordered map of memory regions, which finds those that overlap a query without visiting the rest.

use std::collections::BTreeMap;

use super::region::MemoryRegion;

/// Sorts by length first, since only a long region can overlap a query that starts far above it.
/// Regions of similar length that start near each other, such as the columns of one array, then
/// sort by their stripes, so that a search can skip all whose stripes miss those of the query.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RegionKey {
    /// The region is at most `2^size_class` bytes long.
    size_class: u32,
    /// `start >> size_class`
    bucket: usize,
    /// The period of the stripes, or zero if there are none.
    period: usize,
    /// The width of the stripes, rounded up to a power of two.
    width: usize,
    start: usize,
    id: u64,
}

impl RegionKey {
    fn new(region: &MemoryRegion, id: u64) -> Self {
        // Size classes are a factor of 8 apart, so that a search visits few.
        let len = region.end.saturating_sub(region.start);
        let size_class = len.next_power_of_two().ilog2().next_multiple_of(3).min(usize::BITS - 1);
        let (period, width) =
            region.find_stripes().map_or((0, 0), |(period, width)| (period, width.next_power_of_two()));
        Self { size_class, bucket: region.start >> size_class, period, width, start: region.start, id }
    }

    /// The lowest key above this one whose region could overlap `query`.
    fn find_next_candidate(self, query: &MemoryRegion) -> Self {
        let first_bucket = (query.start >> self.size_class).saturating_sub(1);
        if self.bucket < first_bucket {
            return Self { size_class: self.size_class, bucket: first_bucket, ..Self::default() };
        }
        if self.bucket > query.end >> self.size_class {
            return Self { size_class: self.size_class + 1, ..Self::default() };
        }
        let with_start = |start| Self { start, id: 0, ..self };
        let lowest_start = query.start.saturating_sub(1 << self.size_class);
        if self.start < lowest_start {
            return with_start(lowest_start);
        }
        if self.start >= query.end {
            return Self { width: self.width + 1, ..with_start(0) };
        }
        if self.period != 0 {
            // The distance from the start of a stripe of the query to the start of one of this region.
            let phase = (self.start % self.period + self.period - query.start % self.period) % self.period;
            let gap = query.compute_stripe_width(self.period)..(self.period + 1).saturating_sub(self.width);
            if gap.contains(&phase) {
                return with_start(self.start.saturating_add(gap.end - phase));
            }
        }
        Self { id: self.id + 1, ..self }
    }
}

pub(super) struct RegionMap(BTreeMap<RegionKey, MemoryRegion>);

impl RegionMap {
    pub(super) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// `id` is unique among the entries.
    pub(super) fn insert(&mut self, region: MemoryRegion, id: u64) -> RegionKey {
        let key = RegionKey::new(&region, id);
        self.0.insert(key, region);
        key
    }

    pub(super) fn remove(&mut self, key: &RegionKey) -> Option<MemoryRegion> {
        self.0.remove(key)
    }

    /// Whether any entry may share a byte with `query`.
    pub(super) fn may_overlap(&self, query: &MemoryRegion) -> bool {
        if query.start >= query.end {
            return false;
        }
        let mut lower_bound = RegionKey::default();
        while let Some((key, region)) = self.0.range(lower_bound..).next() {
            if region.may_overlap(query) {
                return true;
            }
            lower_bound = key.find_next_candidate(query);
        }
        false
    }
}
