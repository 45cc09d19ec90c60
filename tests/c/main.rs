//! Exchange with C. `scripts/test` builds `peer.c` against the real header and names the library
//! in `DLBRIDGE_C_PEER`; plain `cargo test` leaves this file out.

use std::mem::offset_of;

use dlbridge::ffi::*;
use dlbridge::{DType, Device, DlTensor, DlView, DlViewMut};
use ndarray::{ArrayView2, array, s};

fn load_symbol<T: Copy>(name: &str) -> T {
    static PEER: std::sync::OnceLock<libloading::Library> = std::sync::OnceLock::new();
    let load =
        || unsafe { libloading::Library::new(std::env::var("DLBRIDGE_C_PEER").expect("run scripts/test")) }.unwrap();
    unsafe { *PEER.get_or_init(load).get::<T>(name).unwrap() }
}

macro_rules! layout {
    ($($type:ty { $($($field:ident).+),* })*) => { [$(size_of::<$type>(), $(offset_of!($type, $($field).+),)*)*] };
}

#[test]
fn structs_match_c_header() {
    let structs = layout! {
        DLTensor { data, device, ndim, dtype, shape, strides, byte_offset }
        DLDevice { device_id }
        DLDataType { bits, lanes }
        DLManagedTensor { manager_ctx, deleter }
        DLManagedTensorVersioned { manager_ctx, deleter, flags, dl_tensor }
        DLPackExchangeAPI {
            header.prev_api, managed_tensor_allocator, managed_tensor_from_py_object_no_sync,
            managed_tensor_to_py_object_no_sync, dltensor_from_py_object_no_sync, current_work_stream
        }
    };
    let flags =
        [DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED];
    let ours = [
        &structs[..],
        &[DLPACK_MAJOR_VERSION as usize, DLPACK_MINOR_VERSION as usize],
        &flags.map(|flag| flag as usize),
    ];
    assert_eq!(ours.concat(), load_symbol::<&[usize; 33]>("layout"));
}

#[test]
fn every_c_code_has_name() {
    let bits = [8, 8, 32, 64, 16, 64, 8, 8, 8, 8, 8, 8, 8, 8, 8, 6, 6, 4, 32];
    let dtypes = load_symbol::<&[i32; 19]>("dtype_codes")
        .iter()
        .zip(bits)
        .map(|(&code, bits)| DType::new(code as u8, bits, 1).to_string());
    assert_eq!(
        dtypes.collect::<Vec<_>>().join(" "),
        "int8 uint8 float32 handle64 bfloat16 complex64 bool float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn \
         float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn bcomplex32"
    );
    assert_eq!(
        load_symbol::<&[i32; 19]>("device_codes")
            .map(|code| Device::new(code, 0).to_string().replace(":0", ""))
            .join(" "),
        "cpu cuda cuda_host opencl vulkan metal vpi rocm rocm_host ext_dev cuda_managed oneapi webgpu hexagon maia \
         trainium tpu tpu_host ascend"
    );
}

#[test]
fn both_abis_round_trip() {
    fn check<M>(
        abi: &str,
        export: fn(DlTensor) -> *mut M,
        import: unsafe fn(*mut M) -> Result<DlTensor, dlbridge::Error>,
    ) {
        let produce = load_symbol::<extern "C" fn() -> *mut M>(&format!("{abi}_produce"));
        let consume = load_symbol::<extern "C" fn(*mut M) -> i64>(&format!("{abi}_consume"));
        let deleted = || unsafe { *load_symbol::<*const i32>("deleted") };

        let before = deleted();
        let theirs = unsafe { import(produce()) }.unwrap();
        assert_eq!(ArrayView2::<f32>::try_from(&theirs).unwrap(), array![[1., 4.], [2., 5.], [3., 6.]]);
        assert_eq!(deleted(), before);
        assert_eq!((consume(export(theirs)), deleted()), (142536, before + 1));

        let ours = std::sync::Arc::new(array![[1f32, 2.], [3., 4.]].slice_move(s![..;-1, ..]));
        assert_eq!((consume(export(ours.clone().into())), std::sync::Arc::strong_count(&ours)), (3412, 1));
    }
    check("versioned", DlTensor::into_raw, DlTensor::from_raw);
    check("legacy", DlTensor::into_raw_legacy, DlTensor::from_raw_legacy);
}

#[test]
fn c_reads_and_writes_borrowed_views() {
    let mut array = array![[1f32, 2.], [3., 4.]];
    load_symbol::<extern "C" fn(&DLTensor, f32)>("set_corner")(
        &DlViewMut::from(array.slice_mut(s![.., 1..])).as_dltensor_mut(),
        9.,
    );
    assert_eq!(load_symbol::<extern "C" fn(&DLTensor) -> i64>("digits")(&DlView::from(array.t()).as_dltensor()), 1394);
}
