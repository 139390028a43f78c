//! One rank's file of a stored run, which can be replayed for exports and charts.

use std::path::PathBuf;

use candle_meter_analysis::{Layers, OPTIMIZER_PATH, Progress, Summary, Traced, Tracer, path_of};
use candle_meter_record::{
    Layer, LayerId, Memory, MemoryPoint, Part, ReadError, Record, RecordSink, Run, RunReader,
};

use crate::history::History;
use crate::state::State;

/// One process of a stored run.
pub struct StoredRank {
    /// Its header.
    pub run: Run,
    /// Its own figures.
    pub summary: Summary,
    /// Whether it is still going.
    pub state: State,
    /// Its latest figures, and its forecast.
    pub progress: Progress,
    /// Its curves.
    pub history: History,
    /// The memory of its largest detailed pass.
    pub memory: Option<Memory>,
    pub(crate) file: PathBuf,
    pub(crate) layers: Layers,
}

/// What [`StoredRank::visit`] passes to its callback.
#[allow(clippy::large_enum_variant, reason = "it is only passed to a callback")]
pub enum Visit<'a> {
    /// A record, as it is read.
    Record(&'a Record),
    /// An earlier step again, now that its energy is known.
    Step(Traced<'a>),
}

impl StoredRank {
    /// The path of one of its layers.
    pub fn path_of(&self, layer: LayerId) -> String {
        path_of(&self.layers, layer)
    }

    /// The path of the row that was running at a point of its memory's curve.
    pub fn path_at(&self, MemoryPoint(_, part, layer, _): MemoryPoint) -> String {
        match part {
            Part::Optimizer => OPTIMIZER_PATH.to_owned(),
            _ => self.path_of(layer),
        }
    }

    /// Reads the file again into `sink`. Every declaration of a layer is replaced by its last one,
    /// so that the layer has the same path in every step as in the summary.
    pub fn replay(&self, sink: &mut impl RecordSink) -> Result<(), ReadError> {
        let finalize = |record: &Record| match record {
            Record::Run(_) => Some(Record::Run(self.run.clone().into())),
            Record::Layer(layer) => Some(Record::Layer(Layer::clone(self.layers.get(&layer.id)?))),
            _ => None,
        };
        let mut finalized =
            |record: &Record| sink.record(finalize(record).as_ref().unwrap_or(record));
        RunReader::open(&self.file)?.replay(&mut finalized)
    }

    /// Calls `visit` with each record, and again with each step once its energy is known. Stops
    /// calling it at its first error.
    pub fn visit<E: From<ReadError>>(
        &self,
        mut visit: impl FnMut(Visit<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut tracer, mut outcome) = (Tracer::default(), Ok(()));
        let mut take = |record: Option<&Record>| {
            match record {
                Some(record) => {
                    tracer.record(record);
                    visit(Visit::Record(record))?;
                }
                None => tracer.end(),
            }
            while let Some(traced) = tracer.next_ready() {
                visit(Visit::Step(traced))?;
            }
            Ok(())
        };
        self.replay(&mut |record: &Record| {
            if outcome.is_ok() {
                outcome = take(Some(record));
            }
        })?;
        outcome.and_then(|()| take(None))
    }
}
