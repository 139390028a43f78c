//! Lists every machine with a GPU that can be rented at a known price.

use std::collections::BTreeSet;

use candle_meter_prices::{Item, Prices, Quote, Resource, Shape, google_gpu_options};

/// A machine with its price.
pub(super) type Offer<'a> = (Shape, Quote<'a>);

/// The machines that are priced whole, and each of Google's combinations of a host and GPUs
/// wherever its parts are priced.
pub(super) fn offers(prices: &Prices) -> Vec<Offer<'_>> {
    let shape_at = |item: &Item, machine: &str, gpu: &str, gpus, spot| Shape {
        gpu: Some(gpu.to_owned()),
        gpus,
        spot,
        ..Shape::new(&item.provider, machine, &item.region)
    };
    let google_options = google_gpu_options();
    let (mut shapes, mut markets) = (BTreeSet::new(), BTreeSet::new());
    for item in prices.items() {
        match &item.resource {
            Resource::Machine(machine, Some(gpu), gpus) => {
                shapes.insert(shape_at(item, machine, gpu, *gpus, item.spot));
            }
            Resource::Gpu(_) | Resource::Fee(_)
                if markets.insert((&item.provider, &item.region, item.spot)) =>
            {
                // Vertex AI lists no spot prices, only a fee to add to Compute Engine's.
                for spot in [item.spot, item.spot || item.provider == "vertex"] {
                    for (machine, gpu, gpus) in &google_options {
                        shapes.insert(shape_at(item, machine, gpu, *gpus, spot));
                    }
                }
            }
            _ => {}
        }
    }
    let is_allowed = |shape: &Shape| {
        let gpu = shape.gpu.clone().unwrap_or_default();
        !shape.has_known_parts() || google_options.contains(&(&shape.machine, gpu, shape.gpus))
    };
    shapes
        .into_iter()
        .filter(is_allowed)
        .filter_map(|shape| prices.quote(&shape).ok().map(|quote| (shape, quote)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offer_has_a_date_and_a_name_that_finds_it() {
        let prices = Prices::default();
        let offers = offers(&prices);
        assert!(offers.len() > 1500);
        for (_, quote) in &offers {
            assert!(quote.origin().as_of.is_some() && quote.usd_per_hour() > 0.0);
        }
        for (shape, _) in offers.iter().step_by(17) {
            let found = prices.find(&shape.to_string(), None, false).unwrap();
            assert_eq!(&found, shape);
        }
    }
}
