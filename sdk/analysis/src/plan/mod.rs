//! Chooses the blocks to recompute under a memory cap. A live run does that for itself, and
//! `candle-meter plan` for a stored one.

mod cap;
mod file;
mod front;
mod room;

pub use self::cap::Cap;
pub use self::file::{FORMAT_VERSION, kept_blocks};
pub use self::front::{Choice, Front};
pub use self::room::{Room, largest_batch, name_blocks};
