//! Copies and casts, against an index-by-index reference.

mod common;

use common::{Case, Memory, Producer, assert_error, bytes_of, size};
use dlbridge::{DType, DlTensor, Element, Error};
use fastrand::Rng;
use half::{bf16, f16};
use num_complex::Complex;

/// One dtype for each kind of element size.
const DTYPES: [DType; 8] = [
    DType::U8,
    DType::BF16,
    DType::F32,
    DType::I64,
    DType::COMPLEX128,
    DType::new(1, 8, 3),
    DType::new(2, 16, 5),
    DType::new(2, 64, 9),
];

fn check_copy(rng: &mut Rng, case: &Case, dtype: DType) {
    let misalignment = rng.usize(..2);
    let memory = Memory::random(rng, case.len * size(dtype) + misalignment);
    let producer = Producer::at(memory.clone(), memory.ptr().wrapping_add(misalignment), dtype, &[]);
    let copy = producer.laid_out(case).import().copy().unwrap();
    assert_eq!((copy.shape(), copy.data_ptr().addr() % 64), (&case.shape[..], 0));
    assert!(bytes_of(&copy) == case.gather_bytes(&memory.bytes()[misalignment..], size(dtype)), "{dtype} {case:?}");
}

fn check_cast<S: Element, T: Element + PartialEq>(
    case: &Case,
    generate: impl Fn(usize) -> S,
    convert: impl Fn(S) -> T,
) {
    let values: Vec<S> = (0..case.len).map(generate).collect();
    let cast = Producer::of(&values, &[]).laid_out(case).import().cast::<T>().unwrap();
    let expected: Vec<T> = case.gather(&values).into_iter().map(convert).collect();
    assert!(cast.shape() == case.shape && cast.as_slice::<T>().unwrap() == expected, "{} {case:?}", S::DTYPE);
}

#[test]
fn copy_random_layouts() {
    let mut rng = Rng::with_seed(1);
    for round in 0..2400 {
        let case = Case::random(&mut rng, if round % 5 == 0 { 40_000 } else { 2000 });
        check_copy(&mut rng, &case, DTYPES[if round % 3 == 0 { round % 8 } else { round % 4 }]);
    }
}

#[test]
fn cast_random_layouts() {
    let mut rng = Rng::with_seed(2);
    for round in 0..600 {
        let case = Case::random(&mut rng, if round % 5 == 0 { 40_000 } else { 2000 });
        match round % 3 {
            0 => check_cast(&case, |i| (i % 251) as u8, f32::from),
            1 => check_cast(&case, |i| i as f32 * 0.37, bf16::from_f32),
            _ => check_cast(&case, |i| (i % 30_011) as i64, |x| x as i16),
        }
    }
}

#[test]
fn transpose_tile_boundaries() {
    let mut rng = Rng::with_seed(3);
    let extents = [2, 3, 4, 5, 6, 7, 8, 9, 10, 15, 16, 17, 18, 33, 63, 64, 65, 257];
    for dtype in &DTYPES[..4] {
        for (rows, columns) in extents.into_iter().flat_map(|rows| extents.map(|columns| (rows, columns))) {
            check_copy(&mut rng, &Case::row_major(&[rows, columns]).permuted(&[1, 0]), *dtype);
        }
    }
}

/// Rows a multiple of 4 KiB apart get smaller tiles or non-temporal stores. Such columns are copied in strips.
#[test]
fn transpose_conflicting_strides() {
    let mut rng = Rng::with_seed(7);
    for dtype in &DTYPES[..4] {
        for rows in [64, 72, 77] {
            for shape in [[2, 8192 / size(*dtype), rows], [2, rows, 8192 / size(*dtype)]] {
                check_copy(&mut rng, &Case::row_major(&shape).permuted(&[0, 2, 1]), *dtype);
            }
        }
    }
}

/// A permutation of short axes and one long axis, which is large enough for the shuffle kernel.
fn generate_short_axes(rng: &mut Rng, max_bytes: usize, element_size: usize) -> Case {
    let mut shape = Vec::from_iter((0..rng.usize(1..5)).map(|_| rng.usize(2..10)));
    let len = rng.usize(20_000..max_bytes) / element_size;
    shape.insert(rng.usize(..shape.len()), len.div_ceil(shape.iter().product()));
    let mut case = Case::row_major(&shape);
    if rng.u8(..3) == 0 {
        let axis = rng.usize(..shape.len());
        case.offset = (shape[axis] - 1) * case.strides[axis] as usize;
        case.strides[axis] *= -1;
    }
    let mut order = Vec::from_iter(0..shape.len());
    rng.shuffle(&mut order);
    case.permuted(&order)
}

#[test]
fn copy_short_axes() {
    let mut rng = Rng::with_seed(5);
    for round in 0..300 {
        let dtype = DTYPES[[0, 1, 2, 3, 5][round % 5]];
        let case = generate_short_axes(&mut rng, if round % 7 == 0 { 900_000 } else { 90_000 }, size(dtype));
        check_copy(&mut rng, &case, dtype);
    }
}

#[test]
fn cast_short_axes() {
    let mut rng = Rng::with_seed(8);
    for round in 0..75 {
        let case = generate_short_axes(&mut rng, if round % 7 == 0 { 900_000 } else { 90_000 }, 2);
        check_cast(&case, |i| i as u16, f32::from);
    }
}

/// From 10 MiB, blocks are smaller and are prefetched. From 16 MiB, rows that are aligned to 32 bytes
/// get non-temporal stores.
#[test]
fn copy_larger_than_cache() {
    let mut rng = Rng::with_seed(6);
    check_copy(&mut rng, &Case::row_major(&[5, 739, 751]).permuted(&[2, 0, 1]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[211, 191, 33]).permuted(&[1, 0, 2]), DType::COMPLEX128);
    check_copy(&mut rng, &Case::row_major(&[220_003, 6]).permuted(&[1, 0]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[61_004, 43]).permuted(&[1, 0]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[301, 601, 12]).permuted(&[1, 0, 2]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[40, 4096, 13]).permuted(&[2, 1, 0]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[8, 660_003]).permuted(&[1, 0]), DType::F32);
    check_copy(&mut rng, &Case::row_major(&[585_016, 9]).permuted(&[1, 0]), DType::F32);
}

#[test]
fn parallel_copy() {
    let mut rng = Rng::with_seed(4);
    check_copy(&mut rng, &Case::row_major(&[1021, 521]).permuted(&[1, 0]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[3, 331, 401]).permuted(&[1, 2, 0]), DType::F64);
    check_copy(&mut rng, &Case::row_major(&[300_007]), DType::COMPLEX128);
}

#[test]
fn parallel_cast() {
    check_cast(&Case::row_major(&[509, 307, 3]).permuted(&[2, 0, 1]), |i| i as i64, |x| x as f64);
}

#[test]
fn parallel_cast_returns_range_error() {
    let mut values = vec![0i64; 900_001];
    values[900_000] = 256;
    assert_error(DlTensor::from(values).cast::<u8>(), "256 does not fit in uint8");
}

#[test]
fn oversized_copy_returns_error() {
    for extent in [1 << 50, 1 << 62] {
        let huge = Producer::of(&[1f32], &[extent]).strided(&[0], 0).import();
        assert!(matches!(huge.copy(), Err(Error::Allocation { .. })));
        assert!(matches!(huge.to_vec::<f32>(), Err(Error::Allocation { .. })));
        assert!(matches!(huge.cast::<f64>(), Err(Error::Allocation { .. })));
    }
}

fn cast<S: Element, T: Element>(values: &[S]) -> Result<Vec<T>, Error> {
    DlTensor::from(values.to_vec()).cast::<T>()?.to_vec()
}

#[test]
fn integer_cast_checks_range() {
    assert_eq!(cast::<i64, i8>(&[-128, 127]).unwrap(), [-128, 127]);
    assert_error(cast::<i64, i8>(&[0, 128]), "128 does not fit in int8");
    assert_error(cast::<i8, u64>(&[-1]), "-1 does not fit in uint64");
    assert_error(cast::<u64, i64>(&[1 << 63]), "does not fit");
}

#[test]
fn float_to_integer_truncates() {
    assert_eq!(cast::<f32, u8>(&[-0.9, 255.9]).unwrap(), [0, 255]);
    assert_eq!(cast::<f32, i32>(&[-2147483648., 2147483520.]).unwrap(), [i32::MIN, 2147483520]);
    assert_eq!(cast::<f64, i32>(&[-2147483648.9, 2147483647.9]).unwrap(), [i32::MIN, i32::MAX]);
}

#[test]
fn out_of_range_float_returns_error() {
    for value in [2147483648., -2147483904., f32::NAN, f32::INFINITY] {
        assert_error(cast::<f32, i32>(&[value]), "does not fit");
    }
    assert_error(cast::<f64, u64>(&[18446744073709551616.]), "does not fit");
    assert_error(cast::<f64, u8>(&[-1.]), "does not fit");
}

#[test]
fn complex_to_real_checks_imaginary_part() {
    assert_eq!(cast::<_, f32>(&[Complex::new(2f64, 0.)]).unwrap(), [2.]);
    assert_error(cast::<_, f32>(&[Complex::new(2f32, 1.)]), "2+1i does not fit in float32");
}

#[test]
fn nonzero_casts_to_true() {
    assert_eq!(cast::<_, bool>(&[0., -0., 0.5, f32::NAN]).unwrap(), [false, false, true, true]);
}

#[test]
fn bool_casts_to_complex() {
    assert_eq!(cast::<_, Complex<f32>>(&[true, false]).unwrap(), [Complex::new(1., 0.), Complex::new(0., 0.)]);
}

#[test]
fn unsupported_cast_returns_error() {
    assert_error(
        DlTensor::from(vec![0u32]).reinterpret(DType::COMPLEX32).unwrap().cast::<f32>(),
        "cannot cast from or to complex32",
    );
}

/// Casts `values` and compares them with `reference`. Chunks of 7 use arithmetic, and a whole slice can
/// use a conversion instruction.
fn check_float_cast<S: Element, T: Element + Into<f32>>(values: &[S], reference: fn(S) -> T) {
    for chunk_len in [values.len(), 7] {
        let results = values.chunks(chunk_len).flat_map(|chunk| cast::<S, T>(chunk).unwrap());
        for (&value, result) in values.iter().zip(results) {
            let (actual, expected): (f32, f32) = (result.into(), reference(value).into());
            assert!(actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan()), "{value:?}");
        }
    }
}

/// Every 16-bit float, the ties between them, and the neighbours of both.
fn list_rounding_samples() -> Vec<f32> {
    let f16_values = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32().to_bits());
    let bf16_values = (0..1 << 16).map(|bits| bits << 16);
    let subnormal_ties = (0..2048).map(|i| (i as f32 / (1 << 25) as f32).to_bits());
    let add_low_bits = |bits: u32| [0, 1, 0xfff, 0x1000, 0x1001, 0x7fff, 0x8000, 0x8001].map(|low| bits | low);
    f16_values.chain(bf16_values).chain(subnormal_ties).flat_map(add_low_bits).map(f32::from_bits).collect()
}

#[test]
fn f16_to_f32_matches_half_crate() {
    check_float_cast(&Vec::from_iter((0..=u16::MAX).map(f16::from_bits)), f16::to_f32);
}

#[test]
fn f32_to_f16_matches_half_crate() {
    check_float_cast(&list_rounding_samples(), f16::from_f32);
}

#[test]
fn f32_to_bf16_matches_half_crate() {
    check_float_cast(&list_rounding_samples(), bf16::from_f32);
}

#[test]
fn f64_to_f16_rounds_once() {
    // Just above a tie: rounding to `f32` first would give the tie, which then rounds down.
    assert_eq!(cast::<f64, f16>(&[1. + 2f64.powi(-11) + 2f64.powi(-40)]).unwrap()[0].to_bits(), 0x3c01);
}

#[test]
fn i64_to_bf16_rounds_once() {
    assert_eq!(
        cast::<i64, bf16>(&[-((1 << 60) + (1 << 52) + 1)]).unwrap()[0].to_f64(),
        -(2f64.powi(60) + 2f64.powi(53))
    );
}

#[test]
fn f64_to_bf16_overflows_and_underflows() {
    assert_eq!(
        cast::<f64, bf16>(&[1e300, -1e-300, f64::INFINITY]).unwrap(),
        [bf16::INFINITY, bf16::NEG_ZERO, bf16::INFINITY]
    );
}

#[test]
fn f64_to_f16_preserves_nan() {
    assert!(cast::<f64, f16>(&[f64::NAN]).unwrap()[0].is_nan());
}

#[test]
fn float8_casts_to_f32() {
    let decode = |dtype, byte: u8| {
        DlTensor::from(vec![byte]).reinterpret(dtype).unwrap().cast::<f32>().unwrap().to_vec::<f32>().unwrap()[0]
    };
    assert_eq!(decode(DType::F8_E4M3FN, 0x7e), 448.);
    assert_eq!(decode(DType::F8_E5M2, 0xfc), f32::NEG_INFINITY);
    assert_eq!(decode(DType::F8_E8M0FNU, 128), 2.);
    assert!(decode(DType::F8_E4M3FNUZ, 0x80).is_nan());
}

/// A real number in the reference implementation of casts.
#[derive(Clone, Copy, Debug)]
enum Real {
    Integer(i128),
    Float(f64),
}

impl Real {
    fn is_zero(self) -> bool {
        matches!(self, Self::Integer(0) | Self::Float(0.0))
    }

    fn truncate(self) -> Option<i128> {
        match self {
            Self::Integer(value) => Some(value),
            Self::Float(value) => value.is_finite().then_some(value as i128),
        }
    }

    /// The nearest value with `precision` significant bits and a unit of at least `2^min_exponent`.
    fn round(self, precision: i32, min_exponent: i32) -> f64 {
        match self {
            Self::Integer(value) => {
                let magnitude = value.unsigned_abs();
                let unit = 1 << (128 - magnitude.leading_zeros() as i32 - precision).max(0);
                let (quotient, remainder) = (magnitude / unit, magnitude % unit);
                let rounds_up = 2 * remainder > unit || (2 * remainder == unit && quotient % 2 == 1);
                ((quotient + u128::from(rounds_up)) * unit) as f64 * value.signum() as f64
            }
            Self::Float(value) if precision == 53 || !value.is_finite() => value,
            Self::Float(value) => {
                let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
                let unit = 2f64.powi((exponent + 1 - precision).max(min_exponent));
                (value / unit).round_ties_even() * unit
            }
        }
    }
}

/// The real and imaginary parts of a value.
type Exact = (Real, Real);

trait Reference: Element {
    fn to_exact(self) -> Exact;
    /// The expected result of a cast, or `None` if it is an error.
    fn from_exact(value: Exact) -> Option<Self>;
}

macro_rules! impl_reference {
    ($($type:ty),* => |$value:ident| $to_exact:expr, |$re:ident, $im:ident| $from_exact:expr) => {$(
        impl Reference for $type {
            fn to_exact(self) -> Exact {
                let $value = self;
                $to_exact
            }

            fn from_exact(($re, $im): Exact) -> Option<Self> {
                $from_exact
            }
        }
    )*};
}
const ZERO: Real = Real::Integer(0);
impl_reference!(bool => |x| (Real::Integer(x.into()), ZERO), |re, im| Some(!re.is_zero() || !im.is_zero()));
impl_reference!(i8, u8, i16, u16, i32, u32, i64, u64 => |x| (Real::Integer(x.into()), ZERO), |re, im| {
    re.truncate().filter(|_| im.is_zero())?.try_into().ok()
});
impl_reference!(f16 => |x| (Real::Float(x.into()), ZERO), |re, im| {
    im.is_zero().then(|| f16::from_f64(re.round(11, -24)))
});
impl_reference!(bf16 => |x| (Real::Float(x.into()), ZERO), |re, im| {
    im.is_zero().then(|| bf16::from_f32(re.round(8, -133) as f32))
});
impl_reference!(f32 => |x| (Real::Float(x.into()), ZERO), |re, im| im.is_zero().then(|| re.round(24, -149) as f32));
impl_reference!(f64 => |x| (Real::Float(x), ZERO), |re, im| im.is_zero().then(|| re.round(53, -1074)));
impl_reference!(Complex<f32>, Complex<f64> => |x| (x.re.to_exact().0, x.im.to_exact().0), |re, im| {
    Some(Complex::new(Reference::from_exact((re, ZERO))?, Reference::from_exact((im, ZERO))?))
});

/// The range limits and rounding ties of every dtype with their neighbours, and special values.
fn list_boundary_values() -> Vec<Exact> {
    let specials = [-0., 0.5, -0.9, 1e-7, 1e-40, 1e-300, 65519.9, 65520., 1e300, f64::INFINITY, f64::NAN];
    let mut reals = Vec::from(specials.map(Real::Float));
    for exponent in [0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 60, 63, 64] {
        for tie in [0, 8, 11, 24, 53].map(|precision| (1i128 << exponent >> precision) * i128::from(precision > 0)) {
            for (sign, delta) in [1, -1].into_iter().flat_map(|sign| [-1, 0, 1].map(|delta| (sign, delta))) {
                let value = sign * ((1 << exponent) + tie + delta);
                reals.extend([Real::Integer(value), Real::Float(value as f64 + 0.5)]);
            }
        }
    }
    let complex = [(ZERO, Real::Float(1.5)), (Real::Float(2.), Real::Float(-0.)), (ZERO, Real::Float(f64::NAN))];
    reals.into_iter().map(|re| (re, ZERO)).chain(complex).collect()
}

/// Casts elements of `dtype`, given as their storage and their exact values, and checks each result or error.
fn check_pair<S: Element, T: Reference>(dtype: DType, samples: &[(S, Exact)]) {
    let run_cast = |values: Vec<S>| DlTensor::from(values).reinterpret(dtype)?.cast::<T>()?.to_vec::<T>();
    let (mut values, mut expected) = (Vec::new(), Vec::new());
    for &(value, exact) in samples {
        match T::from_exact(exact) {
            Some(result) => {
                values.push(value);
                expected.push(result);
            }
            None => assert_error(run_cast(vec![value]), &format!("does not fit in {}", T::DTYPE)),
        }
    }
    // Repetition covers the vector loops and several chunks of a widening cast.
    let results = run_cast(values.iter().copied().cycle().take(1100.max(values.len())).collect()).unwrap();
    for (index, result) in results.iter().enumerate() {
        let (value, expected) = (values[index % values.len()], expected[index % values.len()]);
        // The text distinguishes the two zeros, and is equal for all NaNs.
        assert_eq!(format!("{result:?}"), format!("{expected:?}"), "{value:?} from {dtype} to {}", T::DTYPE);
    }
}

macro_rules! for_each_element {
    ($name:ident => $body:expr) => {
        for_each_element!($name => $body; bool, i8, u8, i16, u16, i32, u32, i64, u64);
        for_each_element!($name => $body; f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
    };
    ($name:ident => $body:expr; $($type:ty),*) => {{
        $({
            type $name = $type;
            $body;
        })*
    }};
}

#[test]
fn every_cast_pair_matches_reference() {
    fn check_source<S: Reference>() {
        let values = list_boundary_values().into_iter().filter_map(S::from_exact);
        let samples = Vec::from_iter(values.map(|value| (value, value.to_exact())));
        for_each_element!(T => check_pair::<S, T>(S::DTYPE, &samples));
    }
    for_each_element!(S => check_source::<S>());
}

/// The reference is the cast to `f32`, which `float8_casts_to_f32` checks.
#[test]
fn every_float8_pair_matches_reference() {
    for dtype in (DType::F8_E3M4.code()..=DType::F8_E8M0FNU.code()).map(|code| DType::new(code, 8, 1)) {
        let tensor = DlTensor::from(Vec::from_iter(0..=u8::MAX)).reinterpret(dtype).unwrap();
        let decoded = tensor.cast::<f32>().unwrap().to_vec::<f32>().unwrap();
        let samples = Vec::from_iter((0..=u8::MAX).zip(decoded.into_iter().map(f32::to_exact)));
        for_each_element!(T => check_pair::<u8, T>(dtype, &samples));
    }
}

#[test]
fn range_error_names_first_value() {
    assert_error(cast::<u16, u8>(&[1, 300, 400]), "300 does not fit in uint8");
    assert_error(cast::<u32, i32>(&[1, u32::MAX]), "4294967295 does not fit in int32");
    assert_error(cast::<f32, u8>(&[1., 256.1]), "256.1 does not fit in uint8");
    assert_error(cast::<i16, i8>(&[vec![0; 600], vec![-129, 128]].concat()), "-129 does not fit in int8");
}
