//! Resolves a machine's name, as a user types it, to a complete [`Shape`]. It fills in the
//! provider, GPUs and region that the name leaves out, and refuses a machine that does not exist.

use candle_meter_energy::is_region;
use candle_meter_input::{Error, invalid, require, unknown};

use crate::catalog::Prices;
use crate::machines::{google_gpu_options, provider_of};
use crate::names::{region_name, sorted_unique};
use crate::rate::{Item, Resource};
use crate::shape::Shape;

/// The default regions of Google Cloud, AWS and Azure.
const DEFAULT_REGIONS: [&str; 3] = ["us-central1", "us-east-1", "eastus"];

impl Prices {
    /// The shape that `name` stands for. If the name has no region, the shape is in `region`, or
    /// else in its cloud's default one.
    pub fn find(&self, name: &str, region: Option<&str>, spot: bool) -> Result<Shape, Error> {
        self.find_with_provider("", name, region, spot)
    }

    /// Like [`Self::find`], with `provider` as the default for a name that has none.
    pub fn find_with_provider(
        &self,
        provider: &str,
        name: &str,
        region: Option<&str>,
        spot: bool,
    ) -> Result<Shape, Error> {
        let mut shape = Shape::parse(name, |word| self.items().any(|item| item.provider == word))?;
        shape.spot |= spot;
        let mut items: Vec<&Item> = self
            .items()
            .filter(|item| item.resource.machine() == Some(&shape.machine))
            .collect();
        if shape.provider.is_empty() {
            let provider = Some(provider)
                .filter(|provider| !provider.is_empty())
                .or_else(|| provider_of(&shape.machine))
                .or(items.first().map(|item| &*item.provider));
            shape.provider = provider.unwrap_or_default().to_owned();
        }
        items.retain(|item| item.provider == shape.provider);
        if items.is_empty() && !shape.has_known_parts() {
            return Err(self.unknown_machine(name, &shape));
        }

        let mut shape = complete_gpus(shape, &items)?;
        self.check_gpus(&shape)?;
        self.check_region(&shape, &shape.region)?;
        if shape.region.is_empty() {
            let regions = || items.iter().map(|item| &*item.region);
            let region = region
                .or(regions().find(|region| DEFAULT_REGIONS.contains(region)))
                .or(shape.is_google().then_some(DEFAULT_REGIONS[0]))
                .or(regions().next());
            shape.region = region_name(region.unwrap_or_default());
        }
        Ok(shape)
    }

    fn unknown_machine(&self, name: &str, shape: &Shape) -> Error {
        let full_name =
            |item: &Item| Some(format!("{}:{}", item.provider, item.resource.machine()?));
        let known = sorted_unique(self.items().filter_map(full_name).collect());
        let key = format!("{}:{}", shape.provider, shape.machine);
        let advice = ". For any other machine, give an hourly price or a file of prices";
        unknown_name("machine", (name, &key), &known, advice)
    }

    /// Checks that the GPU exists and that the machine takes that many of it. A price for this
    /// exact combination, such as one from a user's file, is proof enough.
    fn check_gpus(&self, shape: &Shape) -> Result<(), Error> {
        let whole = Resource::whole(shape);
        let is_priced = |item: &Item| item.provider == shape.provider && item.resource == whole;
        let Some(gpu) = shape.gpu.as_ref().filter(|_| !self.items().any(is_priced)) else {
            return Ok(());
        };
        let mut known = Vec::new();
        for item in self.items() {
            if let Resource::Gpu(gpu) | Resource::Machine(_, Some(gpu), _) = &item.resource {
                known.push(gpu.clone());
            }
        }
        known.extend(google_gpu_options().into_iter().map(|(_, gpu, _)| gpu));
        if !known.contains(gpu) {
            return Err(unknown_name("GPU", (gpu, gpu), &sorted_unique(known), ""));
        }
        let Shape { machine, gpus, .. } = shape;
        match shape.attachable_gpu_counts() {
            Some(counts) if counts.is_empty() => Err(invalid!("{machine} takes no {gpu}")),
            Some(counts) if !counts.contains(gpus) => {
                let counts: Vec<_> = counts.iter().map(u32::to_string).collect();
                let counts = counts.join(" or ");
                Err(invalid!(
                    "{machine} takes {counts} of the {gpu}, but not {gpus}"
                ))
            }
            _ => Ok(()),
        }
    }

    /// Refuses a mistyped region. A real region is accepted even if it has no price.
    pub(crate) fn check_region(&self, shape: &Shape, region: &str) -> Result<(), Error> {
        let mut known: Vec<_> = self
            .items()
            .filter(|item| item.provider == shape.provider || item.provider == shape.cloud())
            .map(|item| item.region.clone())
            .collect();
        if region.is_empty()
            || known.iter().any(|known| known == region)
            || is_region(&format!("{}:{region}", shape.cloud()))
        {
            return Ok(());
        }
        known.retain(|region| !region.is_empty());
        known = sorted_unique(known);
        // A mistyped `spot` is parsed as a region.
        known.push("spot".to_owned());
        Err(unknown_name("region", (region, region), &known, ""))
    }
}

/// Adds the GPUs that the machine always has, or the only ones that its rates, `items`, list.
fn complete_gpus(typed: Shape, items: &[&Item]) -> Result<Shape, Error> {
    let mut shape = typed.clone().with_fixed_gpus();
    require!(
        typed.gpu.is_none() || typed == shape,
        "{} comes only as {shape}",
        shape.machine
    );
    if shape.gpu.is_none()
        && !shape.has_known_parts()
        && let Some(first) = items.first()
        && let Resource::Machine(_, gpu, gpus) = &first.resource
        && items.iter().all(|item| item.resource == first.resource)
    {
        (shape.gpu, shape.gpus) = (gpu.clone(), *gpus);
    }
    Ok(shape)
}

/// Calls the generic [`unknown`] from one place, so that a user's build compiles it once.
fn unknown_name(
    what: &'static str,
    given_and_key: (&str, &str),
    known: &[String],
    advice: &'static str,
) -> Error {
    let known = known.iter().map(|name| (&**name, name.clone()));
    unknown(what, given_and_key, known, advice)
}
