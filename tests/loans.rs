//! Foreign memory lent to Candle.

mod common;

use std::sync::Mutex;

use candle_core::{Device::Cpu, Tensor};
use common::loans::DTYPES;
use common::{Case, Consumer, Memory, Producer, assert_error, bytes_of, size, wait_until};
use dlbridge::candle::{Loan, lend_all, sweep};
use dlbridge::{DlArrayMut, DlTensor, Error};
use fastrand::Rng;

/// Sweeps reach every test's loans, so the tests run one at a time.
static SERIAL: Mutex<()> = Mutex::new(());

fn lend(producer: &Producer) -> Loan {
    unsafe { Loan::new(producer.import()) }.unwrap()
}

fn create_producer() -> Producer {
    Producer::of(&[1f32, 2., 3., 4.], &[2, 2])
}

#[test]
fn non_negative_strides_are_shared() {
    let _serial = SERIAL.lock();
    let mut rng = Rng::with_seed(8);
    for dtype in DTYPES.into_iter().cycle().take(1000) {
        let case = Case::random(&mut rng, 400);
        let memory = Memory::random(&mut rng, case.len * size(dtype));
        let producer = Producer::over(&memory, dtype, &[]).laid_out(&case);
        let source = producer.import();
        let address = source.data_ptr();
        let loan = unsafe { Loan::new(source) };
        if case.has_negative_stride() {
            assert_error(loan, "negative stride; `Tensor::try_from` copies");
        } else {
            let loan = loan.unwrap();
            assert_eq!(loan.dims(), case.shape);
            if loan.elem_count() != 0 {
                assert_eq!(DlTensor::try_from(&*loan).unwrap().data_ptr(), address);
                let read_by_candle = DlTensor::try_from(loan.force_contiguous().unwrap()).unwrap();
                assert_eq!(bytes_of(&read_by_candle), case.gather_bytes(memory.bytes(), size(dtype)), "{case:?}");
            }
        }
        assert_eq!(producer.deleted.get(), 1);
    }
}

#[test]
fn extents_beyond_f32_precision_are_shared() {
    let _serial = SERIAL.lock();
    let mut map = memmap2::MmapMut::map_anon(3 * 33_554_435).unwrap();
    map[3 * 33_554_434] = 7;
    let source = DlTensor::from_owner(map, |map| map[..].into()).with_strides(&[33_554_435], &[3], 0).unwrap();
    let loan = unsafe { Loan::new(source) }.unwrap();
    assert_eq!(loan.get(33_554_434).unwrap().to_scalar::<u8>().unwrap(), 7);
}

#[test]
fn loan_error_names_remedy() {
    let _serial = SERIAL.lock();
    let misaligned = Producer { byte_offset: 1, ..Producer::of(&[0f32; 3], &[2]) };
    assert_error(unsafe { Loan::new(misaligned.import()) }, "not aligned; `Tensor::try_from` copies");
    assert_eq!(misaligned.deleted.get(), 1);
    assert_error(unsafe { Loan::new(vec![true].into()) }, "`cast`");
}

#[test]
fn source_is_released_with_loan() {
    let _serial = SERIAL.lock();
    let producer = create_producer();
    let result = lend(&producer).affine(2., 0.).unwrap();
    assert_eq!((producer.deleted.get(), result.to_vec2::<f32>().unwrap()), (1, vec![vec![2., 4.], vec![6., 8.]]));
}

#[test]
fn source_is_released_with_last_export() {
    let _serial = SERIAL.lock();
    let producer = create_producer();
    let export = Consumer::of(lend(&producer).t().unwrap().try_into().unwrap());
    assert_eq!((sweep(), producer.deleted.get(), export.header().flags), (0, 0, 1));
    drop(export);
    assert_eq!(producer.deleted.get(), 1);
}

#[test]
fn sweep_releases_source_after_last_view() {
    let _serial = SERIAL.lock();
    let producer = create_producer();
    let escaped = lend(&producer).clone();
    assert_eq!((sweep(), escaped.sum_all().unwrap().to_scalar::<f32>().unwrap()), (0, 10.));
    drop(escaped);
    sweep();
    assert_eq!(producer.deleted.get(), 1);
}

#[test]
fn source_is_released_without_later_call() {
    let _serial = SERIAL.lock();
    let producer = create_producer();
    let escaped: Vec<Tensor> = (0..50).map(|_| lend(&producer).detach()).collect();
    drop(escaped);
    assert!(wait_until(|| producer.deleted.get() == 50));
}

#[test]
fn dropped_models_do_not_accumulate() {
    let _serial = SERIAL.lock();
    let model = |count: usize, make: &dyn Fn() -> DlTensor| {
        unsafe { lend_all((0..count).map(|i| (i.to_string(), make())), &Cpu) }.unwrap()
    };
    let _stays = model(400, &|| create_producer().import());
    // 16 tensors of 16 MiB, whose pages are never touched.
    let map = std::sync::Arc::new(memmap2::MmapMut::map_anon(16 << 20).unwrap());
    let large = Producer::at(map.clone(), map.as_ptr().cast_mut(), dlbridge::DType::U8, &[16 << 20]);
    for round in 0..12 {
        let _model = model(16, &|| large.import());
        assert_eq!(large.deleted.get(), 16 * round, "every earlier model is gone");
    }
}

#[test]
fn lent_memory_is_not_written_or_moved() {
    let _serial = SERIAL.lock();
    let producer = create_producer();
    let escaped = lend(&producer).t().unwrap();
    assert_eq!(DlArrayMut::<f32>::try_from(producer.import()).err(), Some(Error::Borrowed));
    assert_error(DlTensor::try_from(escaped).unwrap().into_array_no_copy::<f32, ndarray::Ix2>(), "cannot move");
    let escaped = lend(&producer).t().unwrap();
    drop(escaped);
    assert!(DlArrayMut::<f32>::try_from(producer.import()).is_ok(), "a finished loan must not block a writer");
}

#[test]
fn loan_borrows_its_gaps() {
    let _serial = SERIAL.lock();
    let producer = create_producer();
    let column = |at| Producer { ndim: 1, ..producer.clone() }.strided(&[2], at);
    let _first = lend(&column(0));
    assert_eq!(
        DlArrayMut::<f32>::try_from(column(1).import()).err(),
        Some(Error::Borrowed),
        "Candle's buffer spans the gaps"
    );
}

#[test]
fn tied_weights_share_memory() {
    let _serial = SERIAL.lock();
    let tied = create_producer();
    let weights = unsafe { lend_all([("embed", tied.import()), ("head", tied.import())], &Cpu) }.unwrap();
    assert!(weights.values().all(|weight| DlTensor::try_from(weight).unwrap().data_ptr() == tied.data.cast()));
    drop(weights);
    sweep();
    assert_eq!(tied.deleted.get(), 2);
}

#[test]
fn lend_all_names_each_failure() {
    let _serial = SERIAL.lock();
    let tied = create_producer();
    let named = [("mask", vec![true].into()), ("fine", tied.import()), ("steps", vec![1u16].into())];
    let message = unsafe { lend_all(named, &Cpu) }.unwrap_err().to_string();
    assert!(
        message.contains("`mask`: Candle has no bool") && message.contains("`steps`: Candle has no uint16"),
        "{message}"
    );
    assert!(!message.contains("fine") && tied.deleted.get() == 1);
}

#[test]
fn concurrent_operations_release_each_source_once() {
    let _serial = SERIAL.lock();
    let source = |value| Producer::of(&[value; 4], &[2, 2]);
    let write = |tensor: &Tensor, value| tensor.slice_set(&Tensor::new(&[[value; 2]; 2], &Cpu).unwrap(), 0, 0).unwrap();
    for seed in 0..12 {
        common::loans::exercise(seed, &Cpu, source, write, || ());
    }
}
