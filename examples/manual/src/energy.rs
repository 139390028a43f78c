//! `docs/energy.md`

use candle_core::{Module, Result, Tensor};
use candle_meter::Meter;
use candle_nn::{LayerNorm, Linear};

fn calibrate(meter: Meter, dense: Linear, norm: LayerNorm, x: Tensor) -> Result<()> {
    meter.calibrate("dense", || dense.forward(&x)?.sum_all()?.backward())?;
    meter.calibrate("layer_norm", || norm.forward(&x)?.sum_all()?.backward())?;
    Ok(())
}
