// The whole op with tvm-ffi, unchecked, and with its result from the calling framework's allocator.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using namespace tvm::ffi;

Tensor negative(TensorView x) {
    Tensor y = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
    const float *values = static_cast<const float *>(x.data_ptr());
    float *results = static_cast<float *>(y.data_ptr());
    for (int64_t i = 0, size = x.numel(); i < size; i++) results[i] = -values[i];
    return y;
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(negative, negative);
