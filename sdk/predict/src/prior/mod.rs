//! What is known before a user has measured anything: weights that were fitted on other cards.

mod build;

use std::sync::LazyLock;

use candle_meter_analysis::{Device, Dtype};
use serde::{Deserialize, Serialize};

use crate::{Family, Framework};

static BUILT_IN: LazyLock<Prior> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../data/prior.json")).unwrap_or_default()
});

/// The weights of each card that was measured, and how far off they were on the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prior {
    pub(crate) cards: Vec<Card>,
    /// Of log errors on whole steps: of a card that is not in the prior,
    pub(crate) unseen_step_spread: Option<f64>,
    /// of one that is, and after other models' steps on it have been learnt. These are for cards of
    /// usual and of low power, as the latter slow down with their heat.
    pub(crate) known_step_spread: [Option<f64>; 2],
    pub(crate) learnt_step_spread: [Option<f64>; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub(crate) device: Device,
    pub(crate) framework: Framework,
    /// Its whole steps over the sum of their operators.
    pub(crate) step_scale: f64,
    pub(crate) curves: Vec<Curve>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Curve {
    pub(crate) family: Family,
    pub(crate) dtype: Dtype,
    pub(crate) weights: Vec<f64>,
    /// Of log errors on its own card,
    pub(crate) spread: Option<f64>,
    /// and of this family's on a card that is not in the prior.
    pub(crate) unseen_spread: Option<f64>,
}

impl Prior {
    /// The one that comes with the program.
    pub fn built_in() -> &'static Self {
        &BUILT_IN
    }

    /// The cards that have timings of this family, each with its curve.
    pub(crate) fn curves(
        &self,
        framework: Framework,
        family: Family,
        dtype: Dtype,
    ) -> Vec<(&Card, &Curve)> {
        let cards = self.cards.iter().filter(|card| card.framework == framework);
        let curves = cards.flat_map(|card| card.curves.iter().map(move |curve| (card, curve)));
        curves
            .filter(|(_, curve)| (curve.family, curve.dtype) == (family, dtype))
            .collect()
    }

    pub(crate) fn card(&self, device: &Device, framework: Framework) -> Option<&Card> {
        self.cards
            .iter()
            .find(|card| card.framework == framework && card.device.is_twin_of(device))
    }

    /// Whether it has no card as new as this one among those that were timed in 32 bits.
    pub(crate) fn predates(&self, device: &Device) -> bool {
        let is_as_new = |card: &Card| {
            card.device.capability >= device.capability
                && card.curves.iter().any(|curve| curve.dtype == Dtype::F32)
        };
        device.capability.is_none() || !self.cards.iter().any(is_as_new)
    }
}
