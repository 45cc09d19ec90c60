//! Errors to and from Candle's, so that `?` works in functions that return either.

use crate::error::{Error, ParseDTypeError};
use crate::tensor::take::NotMoved;

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

impl From<NotMoved> for candle_core::Error {
    fn from(not_moved: NotMoved) -> Self {
        not_moved.error.into()
    }
}

impl From<ParseDTypeError> for candle_core::Error {
    fn from(error: ParseDTypeError) -> Self {
        Self::wrap(error)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Backend(error.into())
    }
}
