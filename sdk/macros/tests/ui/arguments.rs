use candle_meter_macros::instrument_layer;

#[instrument_layer("attention")]
fn bare() {}

#[instrument_layer(label = "attention")]
fn unknown() {}

#[instrument_layer(name = attention)]
fn unquoted() {}

#[instrument_layer(name = "")]
fn empty() {}

#[instrument_layer(kind = "dense", kind = "norm")]
fn twice() {}

fn main() {}
