use candle_meter_record::Finding;

#[derive(Default)]
pub(crate) struct Log;

impl Log {
    pub(crate) fn of_this_thread() -> Self {
        Self
    }

    pub(crate) fn take(&self, _: &Finding) -> bool {
        false
    }
}

pub(crate) fn are_missing() -> bool {
    false
}

#[doc(hidden)]
#[macro_export]
macro_rules! __layer_span {
    ($name:literal) => {
        compile_error!("`#[instrument_layer(span)]` needs candle-meter's feature `tracing`")
    };
}
