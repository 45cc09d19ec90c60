//! The errors that the model predicts.

use dlbridge::Error;

/// The variants of [`Error`], without their fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Layout,
    DType,
    UnsupportedDType,
    Rank,
    Shape,
    Misaligned,
    InvalidBool,
    ReadOnly,
    MaybeReadOnly,
    Overlapping,
    Borrowed,
    SharedStorage,
    Variable,
    BufferReplaced,
    NeedsCopy,
    OutOfRange,
}

pub type Expected<T = ()> = Result<T, Failure>;

pub fn require(condition: bool, failure: Failure) -> Expected {
    if condition { Ok(()) } else { Err(failure) }
}

/// Asserts that both results succeed or that both have the same error, and returns the two values.
#[track_caller]
pub fn verify<A, E>(actual: Result<A, Error>, expected: Expected<E>) -> Option<(A, E)> {
    compare_errors(actual.as_ref().err(), expected.as_ref().err().copied());
    actual.ok().zip(expected.ok())
}

#[track_caller]
fn compare_errors(actual: Option<&Error>, expected: Option<Failure>) {
    crate::input::trace(("expected error", expected));
    assert!(actual.map(classify_error) == expected, "expected the error {expected:?}, found {actual:?}");
}

fn classify_error(error: &Error) -> Failure {
    match error {
        Error::Layout(_) => Failure::Layout,
        Error::DType { .. } => Failure::DType,
        Error::UnsupportedDType(_) => Failure::UnsupportedDType,
        Error::Rank { .. } => Failure::Rank,
        Error::Shape { .. } => Failure::Shape,
        Error::Misaligned { .. } => Failure::Misaligned,
        Error::InvalidBool(_) => Failure::InvalidBool,
        Error::ReadOnly => Failure::ReadOnly,
        Error::MaybeReadOnly => Failure::MaybeReadOnly,
        Error::Overlapping => Failure::Overlapping,
        Error::Borrowed => Failure::Borrowed,
        Error::SharedStorage { .. } => Failure::SharedStorage,
        Error::Variable { .. } => Failure::Variable,
        Error::BufferReplaced => Failure::BufferReplaced,
        Error::NeedsCopy(_) => Failure::NeedsCopy,
        Error::OutOfRange(_) => Failure::OutOfRange,
        other => panic!("no operation is expected to fail with {other:?}"),
    }
}
