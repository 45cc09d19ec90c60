// The whole op with nanobind: a checked argument, and a new array of the caller's framework.

#include <nanobind/ndarray.h>

namespace nb = nanobind;
using Input = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <typename Framework> nb::ndarray<Framework, float> negative(Input x) {
    // JAX only shares memory at a 64-byte boundary.
    float *y = static_cast<float *>(operator new(x.nbytes(), std::align_val_t(64)));
    nb::capsule owner(y, [](void *data) noexcept { operator delete(data, std::align_val_t(64)); });
    const float *values = x.data();
    for (size_t i = 0, size = x.size(); i < size; i++) y[i] = -values[i];
    return {y, {x.shape(0), x.shape(1)}, owner};
}

NB_MODULE(nanobind_op, module) {
    module.def("numpy", negative<nb::numpy>);
    module.def("torch", negative<nb::pytorch>);
    module.def("jax", negative<nb::jax>);
}
