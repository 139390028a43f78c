//! Stand-ins for builds without the feature `cuda`. These types have no values, so all the code
//! that handles them is type-checked and then compiled away.

use std::time::Duration;

use candle_core::Device;
use candle_meter_record::{GpuSpecs, Nanos};

use super::Fault;

#[derive(Clone)]
pub(crate) enum DeviceClock {}

#[derive(Clone)]
pub(crate) enum Event {}

pub(crate) enum PoolRetention {}

impl DeviceClock {
    pub(crate) fn new(_: &Device) -> Option<Self> {
        None
    }

    pub(crate) fn device_name(&self) -> Option<String> {
        match *self {}
    }

    pub(crate) fn uuid(&self) -> Option<String> {
        match *self {}
    }

    pub(crate) fn specs(&self) -> Option<GpuSpecs> {
        match *self {}
    }

    pub(crate) fn cost_of_event(&self, _: Duration) -> Duration {
        match *self {}
    }

    pub(crate) fn record(&self) -> Result<Option<Event>, Fault> {
        match *self {}
    }

    pub(crate) fn prepare_to_read(&self) -> Result<(), Fault> {
        match *self {}
    }
}

impl Event {
    pub(crate) fn is_pending(&self) -> bool {
        match *self {}
    }

    pub(crate) fn since(&self, _: &Self) -> Result<Nanos, Fault> {
        match *self {}
    }
}

impl PoolRetention {
    pub(crate) fn new(_: &Device) -> Option<Self> {
        None
    }
}

pub(crate) fn pool_bytes(_: &Device) -> Option<[u64; 3]> {
    None
}

pub(crate) fn reset_pool_peaks(_: &Device) {}
