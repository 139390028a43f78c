use candle_meter_macros::instrument_layer;

#[instrument_layer]
fn broken() {
    let x = ;
}

fn main() {}
