//! Parses one line of a run file, skipping kinds of record that this release does not know.

use std::fmt::{self, Formatter};

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Record;
use crate::compact_step::CompactStep;
use crate::memory::ReleasedMemory;

/// A line's record, or `None` if a later release added its kind. A derived enum would fail on that.
pub(super) struct Line(pub(super) Option<Record>);

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Kind {
    Run,
    Layer,
    Graph,
    Step,
    Totals,
    #[serde(rename = "folded")]
    AggregatedDetail,
    #[serde(rename = "loose_layers")]
    OutOfStepCalls,
    Phase,
    Sensor,
    Window,
    Forecast,
    Finding,
    Gradients,
    Health,
    Checks,
    Account,
    Memory,
    Peak,
    PhasePeak,
    Limits,
    Runtime,
    Inference,
    Dropped,
    End,
    #[serde(other)]
    Unknown,
}

impl<'de> Deserialize<'de> for Line {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(LineVisitor)
    }
}

struct LineVisitor;

impl<'de> Visitor<'de> for LineVisitor {
    type Value = Line;

    fn expecting(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("an object with one record")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Line, A::Error> {
        let mut record = None;
        while let Some(kind) = map.next_key()? {
            record = Some(match kind {
                Kind::Run => Record::Run(map.next_value()?),
                Kind::Layer => Record::Layer(map.next_value()?),
                Kind::Graph => Record::Graph(map.next_value()?),
                Kind::Limits => Record::Limits(map.next_value()?),
                Kind::Runtime => Record::Runtime(map.next_value()?),
                Kind::Step => Record::Step(map.next_value()?),
                Kind::Totals => Record::Step(map.next_value::<CompactStep<'_>>()?.into()),
                Kind::AggregatedDetail => Record::AggregatedDetail(map.next_value()?),
                Kind::OutOfStepCalls => Record::OutOfStepCalls(map.next_value()?),
                Kind::Phase => Record::Phase(map.next_value()?),
                Kind::Sensor => Record::Sensor(map.next_value()?),
                Kind::Window => Record::Window(map.next_value()?),
                Kind::Forecast => Record::Forecast(map.next_value()?),
                Kind::Finding => Record::Finding(map.next_value()?),
                Kind::Gradients => Record::Gradients(map.next_value()?),
                Kind::Health => Record::Health(map.next_value()?),
                Kind::Checks => Record::Checks(map.next_value()?),
                Kind::Account => Record::Memory(map.next_value()?),
                Kind::Memory => Record::Memory(map.next_value::<ReleasedMemory>()?.into()),
                Kind::PhasePeak => Record::PhasePeak(map.next_value()?),
                Kind::Peak => Record::Peak(map.next_value()?),
                Kind::Inference => Record::Inference(map.next_value()?),
                Kind::Dropped => Record::Dropped(map.next_value()?),
                Kind::End => Record::End(map.next_value()?),
                Kind::Unknown => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
            });
        }
        Ok(Line(record))
    }
}
