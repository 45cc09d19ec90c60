//! Everything that depends on the private layout of torch's C++ objects.
//!
//! Each detail is probed on example tensors, once, and is not used if its probe fails. The probes must
//! run without the program's modes.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyByteArray, PyCapsule, PySlice, PyType};

use super::allocation::{AllocationApi, AllocationRef};
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use crate::python::protocols::capsule::{create_capsule, peek_export};
use crate::python::protocols::keeper::{create_keeper, find_keeper, rebind_to_keeper};
use crate::python::protocols::table_import::Table;
use crate::python::runtime::modules::{find_module, parse_version};
use crate::tensor::handle::DlTensor;

/// The versions on which CI runs the reads of a `TensorImpl`.
const TESTED_VERSIONS: [(u32, u32); 1] = [(2, 16)];
/// The word of a `TensorImpl` that points to its storage.
const STORAGE_WORD: usize = 2;
/// The word of a `TensorImpl` that points to its autograd metadata, which has both the `requires_grad`
/// flag and any tangent. It is null for a tensor that autograd has never seen.
const AUTOGRAD_WORD: usize = 3;
/// A `StorageImpl` starts with a class pointer, one or two counts, and the three words of its `DataPtr`.
const STORAGE_WORD_COUNT: usize = 6;
/// The context of foreign memory is the data's address, followed by a `std::function`. In libstdc++,
/// that has its first captured pointer, and a function that identifies its type, in these words.
const CAPTURE_WORD: usize = 1;
const CLOSURE_TYPE_WORD: usize = 3;

/// The address of a C++ object.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Words(NonNull<AtomicPtr<c_void>>);

impl Words {
    /// The C++ object behind a tensor or an untyped storage.
    pub(super) fn from_object(object: &Bound<'_, PyAny>) -> Option<Self> {
        let address = object.getattr(pyo3::intern!(object.py(), "_cdata")).ok()?.extract().ok()?;
        Self::new(std::ptr::with_exposed_provenance_mut(address))
    }

    #[inline]
    fn new(pointer: *mut c_void) -> Option<Self> {
        NonNull::new(pointer.cast()).map(Self)
    }

    /// # Safety
    ///
    /// The object is live, and has more than `index` words.
    #[inline]
    unsafe fn read(self, index: usize) -> *mut c_void {
        // SAFETY: the caller guarantees that the word is inside the object.
        unsafe { self.0.add(index).as_ref() }.load(Relaxed)
    }
}

/// What the foreign memory of a storage was created from.
pub(in crate::python::frameworks) enum StorageSource<'py> {
    /// The argument of `torch.from_numpy`.
    Array(Bound<'py, PyAny>),
    /// The address of the managed tensor that `torch.from_dlpack` took.
    Export(usize),
}

/// Which words of a `StorageImpl` are which. The last two are in the order that the C++ library chose.
pub(super) struct StorageLayout {
    data: usize,
    context: usize,
    deleter: usize,
    api: &'static AllocationApi,
    /// The deleter of foreign memory.
    closure_deleter: Option<usize>,
    /// The closure type of `torch.from_numpy`.
    numpy_closure: Option<usize>,
    /// The closure types of `torch.from_dlpack`, in each ABI, and of the exchange table.
    export_closures: [Option<usize>; 3],
}

impl StorageLayout {
    /// `None` unless new storages look as expected, and a trial shows that torch calls a wrapped deleter.
    pub(super) fn probe(torch: &Bound<'_, PyModule>, table: Option<Table>) -> Option<Self> {
        let py = torch.py();
        let storage = torch.call_method1("UntypedStorage", (8,)).ok()?;
        let (words, address) =
            (Words::from_object(&storage)?, storage.call_method0("data_ptr").ok()?.extract::<usize>().ok()?);
        // SAFETY: it is a live `StorageImpl`.
        let values: [_; STORAGE_WORD_COUNT] = std::array::from_fn(|index| unsafe { words.read(index) }.addr());
        // torch's allocator uses the address as the context too.
        let data = values.iter().position(|&word| word == address)?;
        let (context, deleter) = match *values.get(data + 1..data + 3)? {
            [first, second] if first == address && second != address => (data + 1, data + 2),
            [first, second] if first != address && second == address => (data + 2, data + 1),
            _ => return None,
        };
        let api = AllocationApi::get(py).ok()?;
        let mut layout = Self {
            data,
            context,
            deleter,
            api,
            closure_deleter: None,
            numpy_closure: None,
            export_closures: [None; 3],
        };
        let other = torch.call_method1("UntypedStorage", (8,)).ok()?;
        layout
            .register_example(&other)
            .filter(|&other_deleter| other_deleter == values[deleter] && other_deleter != 0)?;
        // SAFETY: `storage` keeps the object live.
        let allocation = unsafe { layout.acquire(words) }.filter(|allocation| !allocation.is_abandoned())?;
        storage.call_method1("resize_", (4096,)).ok().filter(|_| allocation.is_abandoned())?;

        let _ = other.get_item(PySlice::new(py, 0, 4, 1)).map(|slice| layout.register_example(&slice));
        let create_foreign_storage = || {
            let options = [("dtype", torch.getattr("uint8")?)].into_py_dict(py)?;
            torch
                .call_method("frombuffer", (PyByteArray::new(py, &[0]),), Some(&options))?
                .call_method0("untyped_storage")
        };
        layout.closure_deleter = create_foreign_storage().ok().and_then(|storage| layout.register_example(&storage));
        layout.numpy_closure = layout.probe_numpy_closure(torch);
        let call_from_dlpack = |capsule| torch.call_method1("from_dlpack", (capsule,));
        layout.export_closures = [
            layout
                .probe_export_closure(py, |tensor| call_from_dlpack(create_capsule::<DLManagedTensor>(py, tensor, 0)?)),
            layout.probe_export_closure(py, |tensor| {
                call_from_dlpack(create_capsule::<DLManagedTensorVersioned>(py, tensor, 0)?)
            }),
            table.and_then(|table| layout.probe_export_closure(py, |tensor| table.export(py, tensor))),
        ];
        Some(layout)
    }

    fn probe_numpy_closure(&self, torch: &Bound<'_, PyModule>) -> Option<usize> {
        let array = find_module(pyo3::intern!(torch.py(), "numpy"))?.call_method1("zeros", (1,)).ok()?;
        self.probe_closure(&torch.call_method1("from_numpy", (&array,)).ok()?, |capture| {
            capture == array.as_ptr().cast()
        })
    }

    fn probe_export_closure<'py>(
        &self,
        py: Python<'py>,
        import: impl FnOnce(DlTensor) -> PyResult<Bound<'py, PyAny>>,
    ) -> Option<usize> {
        let example = DlTensor::from(vec![0u8]);
        let keeper = create_keeper(py, example.clone().into_context()).ok()?;
        // SAFETY: the keeper holds the example, which nothing else accesses.
        let tensor = import(unsafe { rebind_to_keeper(&example, keeper.clone()) }).ok()?;
        self.probe_closure(&tensor, |capture| find_keeper(py, capture.addr()).is_some_and(|found| found.is(&keeper)))
    }

    /// The type of the closure that frees the memory of `tensor`, if its capture `is_expected`.
    fn probe_closure(&self, tensor: &Bound<'_, PyAny>, is_expected: impl FnOnce(*mut c_void) -> bool) -> Option<usize> {
        let storage = tensor.call_method0("untyped_storage").ok()?;
        // SAFETY: `storage` keeps the object live.
        let (capture, closure_type) = self.read_closure(&unsafe { self.acquire(Words::from_object(&storage)?) }?)?;
        (is_expected(capture) && closure_type != 0).then_some(closure_type)
    }

    /// Allows the deleter of a new untyped storage to be wrapped, and returns its address.
    pub(super) fn register_example(&self, storage: &Bound<'_, PyAny>) -> Option<usize> {
        // SAFETY: `storage` keeps the object live.
        let deleter = unsafe { Words::from_object(storage)?.read(self.deleter) }.addr();
        (self.api.register_deleter)(deleter);
        Some(deleter)
    }

    /// The start of a storage's memory.
    ///
    /// # Safety
    ///
    /// `storage` is a live `StorageImpl`.
    #[inline]
    pub(super) unsafe fn read_data_address(&self, storage: Words) -> usize {
        // SAFETY: the index is below `STORAGE_WORD_COUNT`.
        unsafe { storage.read(self.data) }.addr()
    }

    /// A reference to a storage's memory. `None` if it owns none, or no example had its deleter.
    ///
    /// # Safety
    ///
    /// `storage` is a live `StorageImpl`.
    #[inline]
    pub(super) unsafe fn acquire(&self, storage: Words) -> Option<AllocationRef> {
        // SAFETY: both indices are below `STORAGE_WORD_COUNT`, and name the fields of the storage's `DataPtr`.
        unsafe { self.api.acquire(storage.0.add(self.deleter).as_ref(), storage.read(self.context)) }
    }

    fn read_closure(&self, allocation: &AllocationRef) -> Option<(*mut c_void, usize)> {
        let allocation = Some(allocation.get()).filter(|it| self.closure_deleter == Some(it.deleter as usize))?;
        let context = Words::new(allocation.context)?;
        // SAFETY: the reference keeps the context live, and a pointer with any `std::function` has five words or more.
        Some(unsafe { (context.read(CAPTURE_WORD), context.read(CLOSURE_TYPE_WORD).addr()) })
    }

    pub(super) fn find_source<'py>(&self, py: Python<'py>, allocation: &AllocationRef) -> Option<StorageSource<'py>> {
        let (capture, closure_type) = self.read_closure(allocation)?;
        if self.numpy_closure != Some(closure_type) {
            return self.export_closures.contains(&Some(closure_type)).then(|| StorageSource::Export(capture.addr()));
        }
        // SAFETY: a closure of this type holds a reference to the array that it captured.
        unsafe { Bound::from_borrowed_ptr_or_opt(py, capture.cast()) }.map(StorageSource::Array)
    }
}

/// Where a `TensorImpl` is found, and that it has the two words above. These save two fifths of a small op's time.
pub(super) struct TensorLayout {
    /// The offset in a Python tensor of its C++ `Tensor`, which is one counted pointer to a `TensorImpl`.
    field_offset: usize,
    /// The deleters of torch's DLPack exports, whose `manager_ctx` points to a C++ `Tensor`.
    export_deleters: Vec<usize>,
}

impl TensorLayout {
    pub(super) fn probe(torch: &Bound<'_, PyModule>) -> Option<Self> {
        let py = torch.py();
        parse_version(torch).filter(|version| TESTED_VERSIONS.contains(version))?;
        let create_example = |requires_grad: bool| {
            torch.call_method("empty", (1,), Some(&[("requires_grad", requires_grad)].into_py_dict(py).ok()?)).ok()
        };
        let (plain, tracked) = (create_example(false)?, create_example(true)?);
        let get_size = |class: Bound<'_, PyType>| class.getattr("__basicsize__").ok()?.extract::<usize>().ok();
        let field_offset = get_size(py.get_type::<PyAny>())?;
        get_size(plain.get_type()).filter(|&size| field_offset + size_of::<usize>() <= size)?;
        let (plain_words, tracked_words) = (Words::from_object(&plain)?, Words::from_object(&tracked)?);
        let storage = Words::from_object(&plain.call_method0("untyped_storage").ok()?)?;
        let mut layout = Self { field_offset, export_deleters: Vec::new() };
        // SAFETY: the field is inside the Python object, and a live `TensorImpl` has some twenty words.
        let is_as_expected = unsafe {
            Words::new(Words::new(layout.get_handle(&plain))?.read(0)) == Some(plain_words)
                && Words::new(plain_words.read(STORAGE_WORD)) == Some(storage)
                && plain_words.read(AUTOGRAD_WORD).is_null()
                && !tracked_words.read(AUTOGRAD_WORD).is_null()
        };
        for max_version in [None, Some((1, 0))] {
            let options = max_version.map(|version| ("max_version", version)).into_py_dict(py).ok()?;
            let capsule = plain.call_method("__dlpack__", (), Some(&options)).ok().and_then(|it| it.cast_into().ok());
            let export = capsule.as_ref().and_then(read_export);
            // SAFETY: the capsule keeps its export live, and `manager_ctx` points to at least a managed tensor.
            let is_tensor = |context: Words| Words::new(unsafe { context.read(0) }) == Some(plain_words);
            layout
                .export_deleters
                .extend(export.filter(|&(_, context)| is_tensor(context)).map(|(deleter, _)| deleter));
        }
        is_as_expected.then_some(layout)
    }

    /// The address of the C++ `Tensor` inside an instance of `torch.Tensor`.
    #[inline]
    pub(super) fn get_handle(&self, tensor: &Bound<'_, PyAny>) -> *mut c_void {
        tensor.as_ptr().wrapping_byte_add(self.field_offset).cast()
    }

    /// The storage of a tensor, and whether it may require grad or have a tangent.
    ///
    /// # Safety
    ///
    /// `handle` points to a live C++ `Tensor`.
    #[inline]
    pub(super) unsafe fn read_tensor(&self, handle: *mut c_void) -> Option<(Words, bool)> {
        // SAFETY: a `Tensor` is a pointer to a `TensorImpl`, which has some twenty words.
        unsafe {
            let tensor = Words::new(Words::new(handle)?.read(0))?;
            Some((Words::new(tensor.read(STORAGE_WORD))?, !tensor.read(AUTOGRAD_WORD).is_null()))
        }
    }

    /// The storage of the tensor in a capsule, if torch exported that. It is live until Python next runs.
    pub(super) fn find_export_storage(&self, capsule: &Bound<'_, PyCapsule>) -> Option<Words> {
        let (_, context) = read_export(capsule).filter(|(deleter, _)| self.export_deleters.contains(deleter))?;
        // SAFETY: the capsule keeps the export live, whose context starts with a `Tensor`.
        Some(unsafe { self.read_tensor(context.0.as_ptr().cast()) }?.0)
    }
}

/// The deleter and the context of the managed tensor that a capsule owns.
fn read_export(capsule: &Bound<'_, PyCapsule>) -> Option<(usize, Words)> {
    // SAFETY: the capsule owns a live struct, and every version has these two fields.
    let (deleter, context) = unsafe {
        match peek_export::<DLManagedTensorVersioned>(capsule).map(NonNull::as_ptr) {
            Some(export) => ((*export).deleter? as usize, (*export).manager_ctx),
            None => peek_export::<DLManagedTensor>(capsule)
                .and_then(|it| Some((it.as_ref().deleter? as usize, it.as_ref().manager_ctx)))?,
        }
    };
    Some((deleter, Words::new(context)?))
}
