//! The live values, the step loop, and the checks that follow each step.

use std::ffi::{c_int, c_void};
use std::rc::{Rc, Weak};

use dlbridge::DType;

use crate::common::{Counter, size};
use crate::input::{Input, trace};
use crate::model::{Memory, Region};
use crate::values::{Handle, create_source};

const MAX_VALUE_COUNT: usize = 10;
const MAX_ELEMENT_COUNT: usize = 48;
const MAX_RANK: usize = 6;

unsafe extern "C" {
    /// Whether AddressSanitizer has marked `address` inaccessible, as it does when an allocation is freed.
    safe fn __asan_address_is_poisoned(address: *const c_void) -> c_int;
}

/// A real value together with its model.
pub trait Value {
    fn get_region(&self) -> Region;

    /// Compares the value with its model, and changes no borrow.
    fn check(&self);

    /// Applies one operation, and pushes whatever remains of the value.
    fn step(self: Box<Self>, pool: &mut Pool);

    fn as_handle(&self) -> Option<&Handle> {
        None
    }
}

pub struct Pool {
    pub input: Input,
    pub values: Vec<Box<dyn Value>>,
    /// The address of each allocation that has not been seen to be freed.
    allocations: Vec<(usize, Weak<Memory>)>,
    /// The drop count of each owner, and the token that its model holds.
    owners: Vec<(Counter, Weak<()>)>,
}

impl Pool {
    pub fn new(data: &[u8]) -> Self {
        Self { input: Input::new(data), values: Vec::new(), allocations: Vec::new(), owners: Vec::new() }
    }

    pub fn run(mut self) {
        while !self.input.is_empty() {
            self.run_step();
        }
        while self.values.pop().is_some() {
            self.check();
        }
        assert!(self.allocations.is_empty(), "the model holds an allocation after every value was dropped");
    }

    /// Runs a few steps on the other values, while the caller holds a view.
    pub fn run_nested_steps(&mut self) {
        trace("begin nested steps");
        for _ in 0..self.input.choose_index(5) {
            self.run_step();
        }
        trace("end nested steps");
    }

    fn run_step(&mut self) {
        let selector = self.input.choose_index(256);
        if self.values.is_empty() || (selector >= 240 && self.values.len() < MAX_VALUE_COUNT) {
            create_source(self);
        } else {
            // Half of the steps take one of the newest values, which are likely to share their memory.
            let candidate_count = self.values.len().min(if selector < 112 { 3 } else { MAX_VALUE_COUNT });
            let value = self.values.remove(self.values.len() - 1 - selector % candidate_count);
            trace(("step", value.get_region()));
            if selector < 224 && self.values.len() < MAX_VALUE_COUNT { value.step(self) } else { trace("drop") }
        }
        self.check();
    }

    fn check(&mut self) {
        dlbridge::candle::sweep();
        self.values.iter().for_each(|value| value.check());
        for (drop_count, token) in &self.owners {
            assert_eq!(drop_count.get(), usize::from(token.strong_count() == 0), "drop count of an owner");
        }
        for (address, _) in self.allocations.extract_if(.., |(_, memory)| memory.strong_count() == 0) {
            let is_freed = __asan_address_is_poisoned(std::ptr::without_provenance(address)) != 0;
            assert!(is_freed, "the allocation at {address:#x} has no holder, but was not freed");
        }
    }

    /// Checks `value`, and keeps it unless it is large.
    pub fn push(&mut self, value: impl Value + 'static) {
        value.check();
        let region = value.get_region();
        if region.len() <= MAX_ELEMENT_COUNT && region.shape.len() <= MAX_RANK {
            self.values.push(Box::new(value));
        }
    }

    /// Usually drops the values that `push_copy` pushes, since a copy shares memory with no other value.
    pub fn sample_copy(&mut self, push_copy: impl FnOnce(&mut Self)) {
        let value_count = self.values.len();
        push_copy(self);
        if self.input.choose_index(4) != 3 {
            self.values.truncate(value_count);
        }
    }

    /// Returns the counter for a real owner, and the token that the model holds until that must be dropped.
    pub fn track_owner(&mut self) -> (Counter, Rc<()>) {
        let (drop_count, token) = (Counter::default(), Rc::new(()));
        self.owners.push((drop_count.clone(), Rc::downgrade(&token)));
        (drop_count, token)
    }

    pub fn track_memory(&mut self, memory: Memory) -> Rc<Memory> {
        let memory = Rc::new(memory);
        if memory.buffer_size.get() > 0 {
            let mut others = self.allocations.iter().filter_map(|(_, other)| other.upgrade());
            assert!(!others.any(|other| other.contains(memory.address)), "expected a new allocation");
            self.allocations.push((memory.address, Rc::downgrade(&memory)));
        }
        memory
    }

    /// Models a new row-major allocation at `address`.
    pub fn track_region(&mut self, address: usize, dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Region {
        Region::new(self.track_memory(Memory::new(address, size(dtype), bytes)), dtype, shape)
    }

    /// Models a row-major copy of `source` at `address`.
    pub fn track_copy(&mut self, address: usize, source: &Region) -> Region {
        self.track_region(address, source.dtype, &source.shape, source.read_normalized())
    }
}
