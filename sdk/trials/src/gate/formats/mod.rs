//! Prints a gate's outcome for people and for CI services. Every format escapes the names of
//! layers and operators, so that a name cannot become markup or a terminal command.

mod benchmarks;
mod junit;
mod phrases;
mod text;

pub use self::benchmarks::{bencher, github_benchmark};
pub use self::junit::junit;
pub use self::text::{markdown, text};
