//! The type hints that PyO3's stub generator writes for our argument and return types.
//!
//! No standard type says "has `__dlpack__`", so arguments name the protocols of `_dlbridge.pyi`,
//! which an extension ships beside its own stub.

/// Defines the hint of an argument or of a result, inside the trait's `impl`.
macro_rules! hint {
    (argument $name:literal) => {
        #[cfg(feature = "python-stubs")]
        const INPUT_TYPE: pyo3::inspect::PyStaticExpr = pyo3::type_hint_identifier!("._dlbridge", $name);
    };
    (result $module:literal $name:literal) => {
        #[cfg(feature = "python-stubs")]
        const OUTPUT_TYPE: pyo3::inspect::PyStaticExpr = pyo3::type_hint_identifier!($module, $name);
    };
}
pub(in crate::python) use hint;
