//! The set of live borrows.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use super::region::MemoryRegion;
use super::region_map::{RegionKey, RegionMap};

/// Up to this many of the newest borrows are kept in a list, which is searched linearly. A borrow
/// that lasts for one call therefore never touches the maps, which are slower.
const MAX_RECENT: usize = 8;

/// Identifies a borrow, and is never reused.
pub(super) type BorrowId = NonZeroU64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BorrowKind {
    Shared,
    Exclusive,
    /// A shared borrow that stands for a foreign consumer, and for no Rust reference.
    Export,
}

impl BorrowKind {
    const ALL: [Self; 3] = [Self::Shared, Self::Exclusive, Self::Export];

    #[inline]
    pub(super) fn conflicts_with(self, other: Self) -> bool {
        self == Self::Exclusive || other == Self::Exclusive
    }
}

#[derive(Clone, Copy)]
pub(super) struct BorrowInfo {
    pub(super) kind: BorrowKind,
    /// The thread that acquired the borrow, or zero if it belongs to no thread.
    pub(super) thread_id: u64,
}

pub(super) struct Registry {
    next_id: BorrowId,
    recent: Vec<(BorrowId, BorrowInfo, MemoryRegion)>,
    older: BTreeMap<BorrowId, (BorrowInfo, RegionKey)>,
    /// The regions of `older`, indexed by `BorrowKind`.
    regions: [RegionMap; 3],
    /// The threads that have acquired a borrow and have not exited.
    pub(super) running_threads: Vec<u64>,
}

impl Registry {
    pub(super) const fn new() -> Self {
        let regions = [const { RegionMap::new() }; 3];
        Self {
            next_id: BorrowId::MIN,
            recent: Vec::new(),
            older: BTreeMap::new(),
            regions,
            running_threads: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn create_id(&mut self) -> NonZeroU64 {
        let id = self.next_id;
        self.next_id = id.saturating_add(1);
        id
    }

    /// Whether a live borrow, of a kind that `filter` accepts, may share a byte with `region`.
    #[inline]
    pub(super) fn has_overlap(&self, region: &MemoryRegion, filter: impl Fn(BorrowKind) -> bool) -> bool {
        let search_older = |&kind: &BorrowKind| filter(kind) && self.regions[kind as usize].may_overlap(region);
        self.recent.iter().any(|(_, info, other)| filter(info.kind) && other.may_overlap(region))
            || (!self.older.is_empty() && BorrowKind::ALL.iter().any(search_older))
    }

    /// Adds a borrow, whether or not it conflicts.
    #[inline(always)]
    pub(super) fn insert(&mut self, region: MemoryRegion, info: BorrowInfo) -> BorrowId {
        if self.recent.len() == MAX_RECENT {
            self.flush_recent();
        }
        let id = self.create_id();
        self.recent.push((id, info, region));
        id
    }

    /// Does nothing if there is no such borrow, as after a `fork`.
    #[inline]
    pub(super) fn remove(&mut self, id: BorrowId) {
        match self.recent.iter().position(|entry| entry.0 == id) {
            Some(index) if index + 1 == self.recent.len() => self.recent.truncate(index),
            Some(index) => drop(self.recent.swap_remove(index)),
            None => drop(self.remove_older(id)),
        }
    }

    /// Makes a borrow shared.
    pub(super) fn downgrade(&mut self, id: BorrowId) {
        if let Some((_, info, _)) = self.recent.iter_mut().find(|entry| entry.0 == id) {
            info.kind = BorrowKind::Shared;
        } else if let Some((info, region)) = self.remove_older(id) {
            self.insert_older(id, BorrowInfo { kind: BorrowKind::Shared, ..info }, region);
        }
    }

    /// Removes the borrows of every running thread but `surviving_thread`.
    #[cfg(unix)]
    pub(super) fn remove_other_threads(&mut self, surviving_thread: u64) {
        let thread_ids = Vec::from_iter(self.running_threads.extract_if(.., |&mut id| id != surviving_thread));
        if thread_ids.is_empty() {
            return;
        }
        self.flush_recent();
        let entries = self.older.iter().filter(|(_, (info, _))| thread_ids.contains(&info.thread_id));
        for id in Vec::from_iter(entries.map(|(&id, _)| id)) {
            self.remove_older(id);
        }
    }

    #[cold]
    fn flush_recent(&mut self) {
        while let Some((id, info, region)) = self.recent.pop() {
            self.insert_older(id, info, region);
        }
    }

    fn insert_older(&mut self, id: BorrowId, info: BorrowInfo, region: MemoryRegion) {
        let key = self.regions[info.kind as usize].insert(region, id.get());
        self.older.insert(id, (info, key));
    }

    fn remove_older(&mut self, id: BorrowId) -> Option<(BorrowInfo, MemoryRegion)> {
        let (info, key) = self.older.remove(&id)?;
        Some((info, self.regions[info.kind as usize].remove(&key)?))
    }
}
