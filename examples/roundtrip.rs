//! Sends tensors ndarray -> DLPack -> Candle -> DLPack -> ndarray, and checks them bit for bit.
//!
//! `cargo run --release --example roundtrip --features candle,safetensors [-- model.safetensors]`

use std::error::Error;
use std::ffi::c_void;
use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use candle_core::Tensor;
use dlbridge::{DType, DlTensor, Element, ManagedTensor};
use half::{bf16, f16};
use ndarray::{Array, ArrayD, ArrayViewD, s};

const HELP: &str = "\
Usage: roundtrip [MODEL.safetensors]

Sends each tensor of the file, or some built-in ones, from ndarray through DLPack to Candle and back.
Prints whether each hop shared the memory, and checks that every bit came back.";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The address of the first element, as a C consumer would read it.
fn get_address(managed: &ManagedTensor<'_>) -> *const c_void {
    // SAFETY: `managed` owns the struct.
    let header = unsafe { (*managed.as_ptr()).dl_tensor };
    header.data.wrapping_byte_add(header.byte_offset as usize)
}

/// Gives the elements another dtype of the same size.
fn reinterpret<Src: Element, Dst: Element>(managed: ManagedTensor<'static>) -> Result<ManagedTensor<'static>> {
    Ok(if Src::DTYPE == Dst::DTYPE { managed } else { DlTensor::try_from(managed)?.reinterpret(Dst::DTYPE)?.into() })
}

/// Converts one array to Candle, as the dtype `Via`, and back, and prints a row about it.
fn check_round_trip<T: Element, Via: Element, const N: usize>(
    name: &str,
    array: ArrayD<T>,
    bits: fn(T) -> [u8; N],
) -> Result<()> {
    let expected = array.mapv(bits);
    let source = array.as_ptr().cast();

    let start = Instant::now();
    let outbound = reinterpret::<T, Via>(ManagedTensor::from(array))?;
    let exported = get_address(&outbound);
    let tensor = Tensor::try_from(outbound)?;
    let mut time = start.elapsed();
    let in_candle = get_address(&ManagedTensor::try_from(&tensor)?);

    let start = Instant::now();
    let inbound = reinterpret::<Via, T>(ManagedTensor::try_from(tensor)?)?;
    let returned = get_address(&inbound);
    let view = ArrayViewD::<T>::try_from(&inbound)?;
    time += start.elapsed();

    if view.mapv(bits) != expected {
        return Err(format!("{name} changed in the round trip").into());
    }
    let addresses = [source, exported, in_candle, returned, view.as_ptr().cast()];
    let hop = |i: usize| match addresses[i] == addresses[i + 1] {
        _ if view.is_empty() => "empty",
        true => "shared",
        false => "copied",
    };
    let (shape, time) = (format!("{:?}", view.shape()), format!("{time:.1?}"));
    let note = if T::DTYPE == Via::DTYPE { String::new() } else { format!(" (as {} in Candle)", Via::DTYPE) };
    print_row([&T::DTYPE.to_string(), &shape, hop(0), hop(1), hop(2), hop(3), &time, &format!("{name}{note}")])
}

fn print_row([dtype, shape, a, b, c, d, time, name]: [&str; 8]) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{dtype:<9} {shape:<15} {a:<7} {b:<9} {c:<7} {d:<10} {time:>8}  {name}")?)
}

fn print_heading() -> Result<()> {
    print_row(["dtype", "shape", "export", "to Candle", "export", "to ndarray", "time", "name"])
}

fn check_built_in() -> Result<usize> {
    let ramp = Array::from_shape_fn((512, 768), |(i, j)| (i * 768 + j) as f32 / 7.).into_dyn();
    let image = Array::from_shape_fn((480, 640, 3), |(y, x, c)| (y + x * c) as u8);
    print_heading()?;
    check_round_trip::<_, bf16, 2>("weights", ramp.mapv(bf16::from_f32), bf16::to_le_bytes)?;
    check_round_trip::<_, f16, 2>("scalar", ndarray::arr0(f16::NAN).into_dyn(), f16::to_le_bytes)?;
    check_round_trip::<_, f32, 4>("dense", ramp.clone(), f32::to_le_bytes)?;
    check_round_trip::<_, f32, 4>("transposed", ramp.reversed_axes(), f32::to_le_bytes)?;
    check_round_trip::<_, u8, 1>("flipped image", image.slice_move(s![..;-1, .., ..]).into_dyn(), u8::to_le_bytes)?;
    check_round_trip::<_, i64, 8>("token ids", Array::from_iter(0..128i64).into_dyn(), i64::to_le_bytes)?;
    Ok(6)
}

fn check_checkpoint(path: &std::path::Path) -> Result<usize> {
    // SAFETY: nothing changes the file while this runs.
    let tensors = unsafe { dlbridge::safetensors::open(path) }?;
    print_heading()?;
    for (name, tensor) in &tensors {
        macro_rules! send {
            ($type:ty as $via:ty) => {
                check_round_trip::<$type, $via, _>(name, tensor.clone().try_into()?, <$type>::to_le_bytes)?
            };
        }
        match tensor.dtype() {
            DType::BOOL => check_round_trip::<bool, u8, 1>(name, tensor.clone().try_into()?, |value| [value.into()])?,
            DType::U8 => send!(u8 as u8),
            DType::I8 => send!(i8 as u8),
            DType::U16 => send!(u16 as i16),
            DType::I16 => send!(i16 as i16),
            DType::U32 => send!(u32 as u32),
            DType::I32 => send!(i32 as i32),
            DType::U64 => send!(u64 as i64),
            DType::I64 => send!(i64 as i64),
            DType::F16 => send!(f16 as f16),
            DType::BF16 => send!(bf16 as bf16),
            DType::F32 => send!(f32 as f32),
            DType::F64 => send!(f64 as f64),
            other => {
                let name = format!("{name} (the bytes of {other} {:?})", tensor.shape());
                check_round_trip::<u8, u8, 1>(&name, tensor.clone().into_bytes()?.try_into()?, u8::to_le_bytes)?;
            }
        }
    }
    Ok(tensors.len())
}

fn run() -> Result<()> {
    let count = match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [] => check_built_in()?,
        [flag] if flag == "--help" || flag == "-h" => return Ok(writeln!(std::io::stdout(), "{HELP}")?),
        [path] if !path.as_encoded_bytes().starts_with(b"-") => check_checkpoint(path.as_ref())?,
        _ => return Err("expected one path or none; see --help".into()),
    };
    Ok(writeln!(std::io::stdout(), "{count} tensors came back bit for bit")?)
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
