use candle_meter_macros::instrument_layer;

#[instrument_layer]
async fn pauses() {}

#[instrument_layer]
const fn constant() {}

#[instrument_layer]
struct Block;

#[instrument_layer]
impl Block {
    fn run(&self) {}
}

#[instrument_layer]
impl Block {
    async fn forward(&self) {}
}

trait Layer {
    #[instrument_layer]
    fn forward(&self);
}

fn main() {}
