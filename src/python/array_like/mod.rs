//! Converting lists, tables and other dtypes without changing a value.

mod argument;
mod leaves;
mod nested;
mod plain_lists;
mod values;

pub use self::argument::ArrayLike;
