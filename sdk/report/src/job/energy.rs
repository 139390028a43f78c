//! Merges the energy of a job's ranks, counting each host and each GPU once.

use std::collections::BTreeMap;

use candle_meter_analysis::{Component, Energy, Summary};
use candle_meter_record::{Basis, Hardware, JOULES_PER_KWH, Scope};

use crate::stored_rank::StoredRank;

/// One piece of hardware, with the component that each rank reported for it.
struct SharedHardware<'a> {
    host: &'a str,
    first: &'a Component,
    all: Vec<(&'a StoredRank, &'a Component)>,
}

pub(super) fn merge(ranks: &[StoredRank], whole: &mut Summary) {
    let (mut order, mut pieces) = (BTreeMap::new(), Vec::<SharedHardware<'_>>::new());
    for rank in ranks {
        let host = rank.run.host.name.as_deref().unwrap_or_default();
        for first in &rank.summary.energy.components {
            // Containers on one machine have their own host names, but a GPU has one UUID.
            let uuid = first.gpu.as_ref().and_then(|gpu| gpu.uuid.as_deref());
            let identity = uuid.map_or((host, &*first.name), |uuid| ("", uuid));
            let index = *order.entry(identity).or_insert_with(|| {
                pieces.push(SharedHardware {
                    host,
                    first,
                    all: Vec::new(),
                });
                pieces.len() - 1
            });
            pieces[index].all.push((rank, first));
        }
    }

    let has_several_hosts = pieces.iter().any(|piece| piece.host != pieces[0].host);
    let (mut gpus_on, mut components, mut kg_co2e) = (BTreeMap::new(), Vec::new(), Some(0.0));
    for piece in &pieces {
        let mut component = piece.merged();
        if component.hardware == Hardware::Gpu {
            let earlier: &mut u32 = gpus_on.entry(piece.host).or_default();
            component.name = format!("gpu{earlier}");
            *earlier += 1;
        }
        if has_several_hosts {
            component.name = format!("{}/{}", piece.host, component.name);
        }
        components.push(component);
        kg_co2e = kg_co2e.zip(piece.kg_co2e()).map(|(a, b)| a + b);
    }

    let known = || components.iter().filter(|part| part.joules.is_some());
    let total_j = sum(known().map(|part| part.joules));
    let modelled = known().filter(|part| part.basis == Basis::Modelled);
    let energies = || ranks.iter().map(|rank| &rank.summary.energy);
    let mut energy = Energy::default();
    energy.total_j = total_j;
    energy.basis = known().map(|part| part.basis).max();
    energy.modelled_j = total_j.and(sum(modelled.map(|part| part.joules)).or(Some(0.0)));
    energy.power_avg_w = sum(known().map(|part| part.power_avg_w));
    energy.too_short = energies().any(|energy| energy.too_short);
    energy.calibrated_w = std::mem::take(&mut whole.energy.calibrated_w);
    let resident = energies().filter_map(|energy| energy.resident_bytes);
    energy.resident_bytes = resident.reduce(u64::saturating_add);
    energy.components = components;
    whole.energy = energy;

    // If the ranks are on different grids, report the intensity that makes energy × PUE × intensity
    // equal the emissions.
    let emissions = &mut whole.emissions;
    emissions.kg_co2e = total_j.and(kg_co2e);
    let intensity = || {
        let kwh = total_j.filter(|&joules| joules > 0.0)? * emissions.pue? / JOULES_PER_KWH;
        Some(1e3 * kg_co2e? / kwh)
    };
    if ranks.iter().any(|rank| rank.run.grid != ranks[0].run.grid) {
        emissions.g_per_kwh = intensity();
        emissions.source = Some("the mean of the ranks' own figures".to_owned());
        emissions.assumed = ranks.iter().any(|rank| rank.summary.emissions.assumed);
        (emissions.place, emissions.year) = (None, None);
    }
}

impl<'a> SharedHardware<'a> {
    /// The components that count towards the total. Processes' shares add up, but readings of the
    /// whole device do not, so the largest of those represents them all.
    fn counted(&self) -> Vec<(&'a StoredRank, &'a Component)> {
        let views = self.all.iter().copied();
        let (whole, parts): (Vec<_>, Vec<_>) =
            views.partition(|(_, view)| view.scope == Scope::Device);
        let joules = |view: &(_, &Component)| view.1.joules.unwrap_or(0.0);
        match whole
            .into_iter()
            .max_by(|a, b| joules(a).total_cmp(&joules(b)))
        {
            Some(largest) if joules(&largest) >= parts.iter().map(joules).sum() => vec![largest],
            _ => parts,
        }
    }

    fn merged(&self) -> Component {
        let counted: Vec<_> = self.counted().into_iter().map(|(_, view)| view).collect();
        if let [only] = counted[..] {
            return only.clone();
        }
        let mut merged = self.first.clone();
        merged.joules = sum(counted.iter().map(|view| view.joules));
        merged.power_avg_w = sum(counted.iter().map(|view| view.power_avg_w));
        merged.power_peak_w = None;
        merged.basis = counted
            .iter()
            .map(|view| view.basis)
            .fold(merged.basis, Ord::max);
        merged.scope = Scope::Process;
        merged.coverage = counted.iter().map(|view| view.coverage).fold(1.0, f64::min);
        merged.method = format!(
            "the sum of {} ranks, the first with {}",
            counted.len(),
            merged.method
        );
        merged
    }

    fn kg_co2e(&self) -> Option<f64> {
        let of_view = |(rank, view): (&StoredRank, &Component)| match view.joules {
            None | Some(0.0) => Some(0.0),
            Some(joules) => {
                Some(rank.summary.emissions.kg_co2e? * joules / rank.summary.energy.total_j?)
            }
        };
        self.counted().into_iter().map(of_view).sum()
    }
}

/// The sum of the known figures, or `None` if none is known.
fn sum(figures: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    figures.flatten().reduce(|a, b| a + b)
}
