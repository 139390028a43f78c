//! What a training program calls: the meter and its builder, the guards for steps and phases, and
//! the wrappers for layers, backward passes and optimizers. `lib.rs` re-exports it all.

mod backward;
mod benchmark;
mod builder;
mod gradient_check;
mod guards;
mod layer;
mod meter;
mod optimizer;

pub use backward::backward;
pub use benchmark::{Benchmark, Turn};
pub use builder::MeterBuilder;
pub use gradient_check::{GradientCheck, check_gradients};
pub use guards::{Data, Phase, Step};
pub use layer::{Instrumented, InstrumentedT, layer};
pub use meter::Meter;
pub use optimizer::Metered;
