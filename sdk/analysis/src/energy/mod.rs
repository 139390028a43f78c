//! Attributes the sensors' energy to the steps, phases and layers that ran while it was used.
//!
//! [`EnergyTracker`] keeps each sensor's energy over time (`curve`). Each phase and each set of
//! steps has a `bucket` of time intervals, whose energy is read from that curve. Time in which
//! several threads were in different phases is split between them (`overlaps`). A step's energy is
//! then divided among its layers (`shares`).

mod bucket;
mod carbon;
mod component;
mod curve;
mod overlaps;
mod shares;
mod step_power;
mod tracker;

pub(crate) use self::bucket::BucketId;
pub(crate) use self::step_power::StepPower;
pub(crate) use self::tracker::EnergyTracker;
