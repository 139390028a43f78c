//! `docs/cuda.md`

use std::sync::mpsc::Receiver;

use candle_core::{Device, Result, Tensor};
use candle_meter::Meter;

fn copy_on_the_training_thread(
    meter: Meter,
    receiver: Receiver<Tensor>,
    device: Device,
) -> Result<()> {
    for batch in meter.data(receiver) {
        let batch = batch.to_device(&device)?;
    }
    Ok(())
}
