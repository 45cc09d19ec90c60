//! Exclusive mutable views, tracked by address.

mod common;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use common::{Case, Consumer, Memory, Producer};
use dlbridge::ffi::DLPACK_FLAG_BITMASK_READ_ONLY;
use dlbridge::{DType, DlArray, DlArrayMut, DlTensor, Error};
use fastrand::Rng;
use ndarray::{ArcArray1, Array1};

fn read(producer: &Producer) -> Result<DlArray<u8>, Error> {
    producer.import().try_into()
}

fn write(producer: &Producer) -> Result<DlArrayMut<u8>, Error> {
    producer.import().try_into()
}

fn create_producer() -> Producer {
    Producer::of(&[0u8; 4], &[4])
}

#[test]
fn read_only_import_rejects_writer() {
    let producer = Producer { flags: DLPACK_FLAG_BITMASK_READ_ONLY, ..create_producer() };
    assert_eq!(write(&producer).err(), Some(Error::ReadOnly));
    assert!(!unsafe { producer.import().assume_writable() }.is_writable());
}

#[test]
fn broadcast_rejects_writer() {
    assert_eq!(write(&create_producer().strided(&[0], 0)).err(), Some(Error::Overlapping));
}

#[test]
fn legacy_import_needs_assume_writable() {
    let mut legacy = create_producer().import_legacy().unwrap();
    assert_eq!(legacy.as_slice_mut::<u8>(), Err(Error::MaybeReadOnly));
    assert!(unsafe { legacy.assume_writable() }.as_slice_mut::<u8>().is_ok());
}

#[test]
fn clones_and_exports_allow_writer() {
    let mut tensor = DlTensor::from(vec![0u8; 4]);
    let (clone, export) = (tensor.clone(), Consumer::of(tensor.clone()));
    DlArrayMut::<u8>::try_from(&mut tensor).unwrap().fill(7);
    assert_eq!([clone.to_vec::<u8>().unwrap(), export.reexport().import().to_vec().unwrap()], [[7; 4]; 2]);
}

#[test]
fn derived_handle_stays_writable_beside_clone() {
    let tensor = DlTensor::from(vec![0u8; 4]);
    tensor.clone().with_shape(&[2, 2]).unwrap().view_mut::<u8>().unwrap()[[1, 0]] = 7;
    assert_eq!(tensor.as_slice::<u8>().unwrap(), [0, 0, 7, 0]);
}

#[test]
fn view_of_clone_blocks_writer() {
    let mut tensor = DlTensor::from(vec![0u8; 4]);
    let part = tensor.clone().reinterpret(DType::I8).unwrap().slice_axis(0, 3.., 1).unwrap();
    let values = part.as_slice::<i8>().unwrap();
    assert_eq!((tensor.as_slice_mut::<u8>(), values), (Err(Error::Borrowed), &[0][..]));
}

#[test]
fn reader_blocks_writer_of_second_import() {
    let producer = create_producer();
    let readers = [read(&producer).unwrap(), read(&producer).unwrap()];
    assert_eq!(write(&producer).err(), Some(Error::Borrowed));
    drop(readers);
    assert!(write(&producer).is_ok());
}

#[test]
fn writer_blocks_all_access_to_second_import() {
    let producer = create_producer();
    let writer = write(&producer).unwrap();
    assert_eq!(read(&producer).err(), Some(Error::Borrowed));
    assert_eq!(write(&producer).err(), Some(Error::Borrowed));
    assert_eq!(producer.import().copy().err(), Some(Error::Borrowed));
    drop(writer);
    assert!(write(&producer).is_ok());
}

#[test]
fn cloned_guard_blocks_writer() {
    let producer = create_producer();
    let _clone = read(&producer).unwrap().clone();
    assert_eq!(write(&producer).err(), Some(Error::Borrowed));
}

#[test]
fn guard_on_borrowed_handle_releases_in_drop() {
    let mut tensor = DlTensor::from(vec![1u8]);
    let guard = DlArray::<u8>::try_from(&tensor).unwrap();
    assert_eq!(DlArrayMut::<u8>::try_from(&mut tensor).err(), Some(Error::Borrowed));
    drop(guard);
    assert!(DlArrayMut::<u8>::try_from(&mut tensor).is_ok());
}

#[test]
fn shared_use_of_handle_ends_mutable_view() {
    let mut tensor = create_producer().import();
    tensor.as_slice_mut::<u8>().unwrap()[0] = 1;
    assert_eq!(tensor.clone().as_slice::<u8>().unwrap()[0], 1);
}

#[test]
fn bare_view_keeps_borrow_until_end_views() {
    let producer = create_producer();
    let mut tensor = producer.import();
    tensor.as_slice::<u8>().unwrap();
    common::assert_error(write(&producer), "`DlArray`, `DlArrayMut` or export, or call `end_views()`");
    tensor.end_views();
    assert!(write(&producer).is_ok());
}

#[test]
fn downgrade_works_among_many_borrows() {
    let mut parts = DlTensor::from(vec![0u8; 100]).split(0, &[1; 100]).unwrap();
    let mut clone = parts[0].clone();
    parts.iter_mut().for_each(|part| part.as_slice_mut::<u8>().unwrap()[0] = 1);
    assert_eq!(clone.to_vec::<u8>(), Err(Error::Borrowed));
    assert_eq!(parts[0].as_slice::<u8>().unwrap(), clone.to_vec::<u8>().unwrap());
    assert_eq!(clone.as_slice_mut::<u8>(), Err(Error::Borrowed));
}

/// With many live borrows, the registry searches its ordered maps and not its short list.
#[test]
fn many_strided_borrows_match_reference() {
    let (mut rng, memory) = (Rng::with_seed(7), Memory::new(&[0u8; 1 << 16]));
    let mut writers = Vec::<(DlArrayMut<u8>, HashSet<usize>)>::new();
    for _ in 0..3000 {
        let strides = vec![rng.choice([16, 64, 256, 1024]).unwrap(), 1];
        let case =
            Case { shape: vec![rng.usize(1..20), rng.usize(1..6)], strides, offset: rng.usize(..30_000), len: 0 };
        let positions = HashSet::from_iter(case.positions());
        let writer = write(&Producer::over(&memory, DType::U8, &[]).laid_out(&case));
        assert_eq!(writer.is_ok(), writers.iter().all(|(_, other)| other.is_disjoint(&positions)), "{case:?}");
        writers.extend(writer.ok().map(|writer| (writer, positions)));
        if writers.len() > 150 {
            writers.swap_remove(rng.usize(..150));
        }
    }
}

#[test]
fn interleaved_parts_do_not_conflict() {
    let memory = Memory::new(&[0u8; 8 * 10 * 3]);
    let part =
        |shape: &[i64], strides: &[i64], offset| Producer::over(&memory, DType::U8, shape).strided(strides, offset);
    let all = |parts: &[Producer]| parts.iter().map(write).collect::<Result<Vec<_>, _>>().map(drop);
    assert_eq!(all(&[0, 1, 2].map(|channel| part(&[8, 10], &[30, 3], channel))), Ok(()));
    assert_eq!(all(&[0, 1, 2].map(|channel| part(&[8, 2], &[30, 3], channel))), Ok(()));
    assert_eq!(all(&[0, 15].map(|half| part(&[8, 5], &[30, 3], half))), Ok(()));
    assert_eq!(all(&[0, 15, 120, 135].map(|tile| part(&[4, 5, 3], &[30, 3, 1], tile))), Ok(()));
    assert_eq!(all(&[part(&[8], &[30], 0), part(&[8], &[-30], 211)]), Ok(()));
    assert_eq!(all(&[part(&[8], &[30], 4), part(&[30], &[1], 60)]), Err(Error::Borrowed));
}

#[test]
fn image_tiles_conflict_only_if_overlapping() {
    let memory = Memory::new(&vec![0u8; 8 * 3 * 224 * 224]);
    let tile = |top: usize| {
        Producer::over(&memory, DType::U8, &[8, 3, 112, 112]).strided(&[3 * 224 * 224, 224 * 224, 224, 1], top * 224)
    };
    let upper = write(&tile(0)).unwrap();
    assert!(write(&tile(112)).is_ok() && write(&tile(111)).is_err());
    drop(upper);
}

#[test]
fn random_slices_conflict_only_if_overlapping() {
    let memory = Memory::new(&[0u8; 1 << 15]);
    let mut rng = Rng::with_seed(6);
    for _ in 0..3000 {
        let whole = Case::row_major(&Vec::from_iter((0..rng.usize(1..6)).map(|_| rng.usize(1..8))));
        let [first, second] = [(); 2].map(|()| {
            let mut part = whole.clone();
            for (extent, stride) in part.shape.iter_mut().zip(&whole.strides) {
                let start = rng.usize(..*extent);
                (part.offset, *extent) = (part.offset + start * *stride as usize, rng.usize(1..=*extent - start));
            }
            let mut order = Vec::from_iter(0..part.shape.len());
            rng.shuffle(&mut order);
            part.permuted(&order)
        });
        let are_disjoint =
            HashSet::<usize>::from_iter(first.positions()).is_disjoint(&HashSet::from_iter(second.positions()));
        let view = |case| write(&Producer::over(&memory, DType::U8, &[]).laid_out(case));
        let _first = view(&first).unwrap();
        assert_eq!(view(&second).is_ok(), are_disjoint, "{first:?} and {second:?}");
    }
}

#[test]
fn no_overlap_is_missed() {
    let mut rng = Rng::with_seed(5);
    let memory = Memory::new(&[0u8; 4096]);
    let (mut rejected, mut interleaved) = (0, 0);
    for _ in 0..4000 {
        let [(a, first), (b, second)] = [(); 2].map(|()| {
            let shape: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.usize(1..5)).collect();
            let strides = shape.iter().map(|_| [1, 2, 3, 4, 6, 12, 24, -4, -12][rng.usize(..9)]).collect();
            let case = Case { shape, strides, offset: 200 + rng.usize(..24), len: 0 };
            (Producer::over(&memory, DType::U8, &[]).laid_out(&case), HashSet::<usize>::from_iter(case.positions()))
        });
        let Ok(_writer) = write(&a) else { continue };
        match read(&b) {
            Ok(_) => {
                assert!(first.is_disjoint(&second));
                interleaved +=
                    usize::from(first.iter().max() > second.iter().min() && second.iter().max() > first.iter().min());
            }
            Err(_) => rejected += 1,
        }
    }
    assert!(rejected > 100 && interleaved > 100, "{rejected} rejected, {interleaved} interleaved");
}

#[test]
fn shared_data_cannot_return_writable() {
    let array = ArcArray1::from(vec![1u8, 2]);
    let arc = Arc::new(Array1::from(vec![1u8, 2]));
    for tensor in [DlTensor::from(array.clone()), DlTensor::from(arc.clone())] {
        let reexported = Consumer::of(tensor).reexport();
        assert!(reexported.import().is_writable());
        assert_eq!(write(&reexported).err(), Some(Error::Borrowed));
        assert!(read(&reexported).is_ok());
    }
}

#[test]
fn earlier_view_blocks_writer_of_export() {
    let tensor = DlTensor::from(vec![1u8, 2]);
    let view = tensor.as_slice::<u8>().unwrap();
    assert_eq!(write(&Consumer::of(tensor.clone()).reexport()).err(), Some(Error::Borrowed));
    assert_eq!(view, [1, 2]);
}

#[test]
fn borrows_outlive_their_thread() {
    let memory = Memory::new(&[0u8; 1000]);
    let cell = |at| Producer::over(&memory, DType::U8, &[1]).strided(&[1], at);
    let mut views: Vec<_> =
        std::thread::scope(|s| s.spawn(|| (0..1000).map(|at| read(&cell(at)).ok()).collect()).join().unwrap());
    views.iter_mut().step_by(2).for_each(|view| *view = None);
    for at in 0..1000 {
        assert_eq!(write(&cell(at)).is_ok(), at % 2 == 0);
    }
    let whole = Producer::over(&memory, DType::U8, &[1000]);
    assert!(write(&whole).is_err());
    drop(views);
    assert!(write(&whole).is_ok());
}

#[test]
fn racing_readers_and_writers_exclude_each_other() {
    const WRITER: usize = 1 << 16;
    let producer = Producer::of(&[0u8; 4], &[4]);
    let (inside, writes) = (AtomicUsize::new(0), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for seed in 0..3 {
            let (producer, inside, writes) = (&producer, &inside, &writes);
            scope.spawn(move || {
                let mut rng = Rng::with_seed(seed);
                for _ in 0..20_000 {
                    if rng.bool() {
                        let Ok(_view) = read(producer) else { continue };
                        assert!(inside.fetch_add(1, Ordering::SeqCst) < WRITER);
                        inside.fetch_sub(1, Ordering::SeqCst);
                    } else if let Ok(_view) = write(producer) {
                        assert_eq!(inside.fetch_add(WRITER, Ordering::SeqCst), 0);
                        writes.fetch_add(1, Ordering::SeqCst);
                        inside.fetch_sub(WRITER, Ordering::SeqCst);
                    }
                }
            });
        }
    });
    assert!(writes.into_inner() > 0);
}

#[test]
fn empty_view_beside_many_strided_borrows_succeeds() {
    let matrix = DlTensor::zeros(&[4, 16], dlbridge::DType::U8).unwrap();
    let columns = matrix.clone().split(1, &[1; 16]).unwrap();
    let _guards = Vec::from_iter(columns.into_iter().map(|column| DlArrayMut::<u8>::try_from(column).unwrap()));
    let empty = matrix.slice_axis(0, 1.., 1).unwrap().slice_axis(0, 0..0, 1).unwrap();
    assert!(empty.as_slice::<u8>().unwrap().is_empty());
}
