//! A sweep's design: its command, and what it varies. The design expands into settings, one for
//! each combination of values.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::str::FromStr;
use std::time::Duration;

use candle_meter_record::{Secrets, is_secret};
use serde::{Deserialize, Serialize};

use super::fields::is_reserved;
use crate::Error;

const MAX_SETTINGS: usize = 1000;

/// Everything that decides what a trial measures. A sweep resumes only if its design is the same.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Design {
    /// The program and its arguments, with `{NAME}` placeholders for the axes. It is never empty.
    pub command: Vec<String>,
    /// The parameters of the command that are varied.
    pub axes: Vec<Axis>,
    /// Power limits in watts. `None` keeps the GPU's current limit.
    pub power_caps: Vec<Option<u32>>,
    /// Clocks in MHz. `None` leaves the clock unlocked.
    pub clock_locks: Vec<Option<u32>>,
    /// Power limits that change during a trial. They are further values of the power axis.
    pub ramps: Vec<Ramp>,
    /// How long a ramp takes.
    pub ramp_time: Duration,
    /// How long to measure the idle machine before and after each trial.
    pub idle: Duration,
}

/// A varied parameter and its values, as in `batch=16,32,64`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    name: String,
    values: Vec<String>,
}

/// A power limit that moves linearly from the first number of watts to the second, and stays there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ramp(pub(super) [u32; 2]);

/// One combination of the design's values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setting {
    /// Each axis's name and value.
    pub(super) values: Vec<(String, String)>,
    pub(super) power_cap: Option<u32>,
    pub(super) clock_lock: Option<u32>,
    pub(super) ramp: Option<Ramp>,
}

impl FromStr for Axis {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some((name, values)) = text.split_once('=') else {
            return Err("it must be a name and its values, as in batch=16,32,64");
        };
        let name = name.trim().to_owned();
        let mut values: Vec<_> = values.split(',').map(str::trim).map(String::from).collect();
        values.retain(|value| !value.is_empty());
        let is_allowed = |c: char| c.is_alphanumeric() || "_-".contains(c);
        if !name.starts_with(char::is_alphabetic) || !name.chars().all(is_allowed) {
            Err("the name must start with a letter, and contain only letters, digits, - and _")
        } else if is_reserved(&name) {
            Err(
                "that name is reserved for a field of the results. To vary the hardware, use --power-cap or --clock-lock",
            )
        } else if values.is_empty() || has_duplicates(&values) {
            Err("it must have at least one value, and no value twice")
        } else {
            Ok(Self { name, values })
        }
    }
}

impl FromStr for Ramp {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ends = text.split_once("..").or(text.split_once([':', '-']));
        let watts = |text: &str| text.trim().trim_end_matches(['W', 'w']).parse().ok();
        let ramp = ends.and_then(|(from, to)| Some(Self([watts(from)?, watts(to)?])));
        ramp.ok_or("it must be two numbers of watts, as in 150..300")
    }
}

impl Design {
    /// The credentials in the command and its values, and in the environment that trials inherit.
    pub(super) fn secrets(&self) -> Secrets {
        let mut secrets = Secrets::of_this_process();
        secrets.add_from_command(&self.command);
        for Axis { name, values } in &self.axes {
            for value in values {
                let mut setting = Setting::default();
                setting.values.push((name.clone(), value.clone()));
                secrets.add_from_command(&setting.substitute(&self.command));
                if is_secret(name, value) {
                    secrets.add_from_command(&[format!("--{name}={value}")]);
                }
            }
        }
        secrets
    }

    /// A digest of the values that [`redacted`](Self::redacted) hides although they may be ordinary
    /// settings. It tells apart two designs that look the same once redacted.
    pub(super) fn hidden_digest(&self) -> u16 {
        let mut words = self.command.clone();
        words.extend(self.axes.iter().flat_map(|axis| axis.values.clone()));
        self.secrets().digest_of_uncertain(&words.join(" "))
    }

    /// A copy without credentials, to show and store. Values that then look alike are numbered.
    pub(super) fn redacted(&self) -> Self {
        let (secrets, mut design) = (self.secrets(), self.clone());
        for word in &mut design.command {
            *word = secrets.hide(word);
        }
        for Axis { values, .. } in &mut design.axes {
            *values = values.iter().map(|value| secrets.hide(value)).collect();
            if has_duplicates(values) {
                for (number, value) in (1..).zip(values) {
                    *value += &format!(" #{number}");
                }
            }
        }
        design
    }

    /// Every combination of values.
    pub(super) fn settings(&self) -> Result<Vec<Setting>, Error> {
        let mut names = BTreeSet::new();
        for Axis { name, .. } in &self.axes {
            if !names.insert(name) {
                return Err(Error::InvalidSweep(format!("{name} is varied twice")));
            }
            let placeholder = format!("{{{name}}}");
            if !self.command.iter().any(|word| word.contains(&placeholder)) {
                return Err(Error::InvalidSweep(format!(
                    "the command has no {placeholder}, so varying it would change nothing"
                )));
            }
        }
        let mut settings = vec![Setting::default()];
        for Axis { name, values } in &self.axes {
            settings = cross(settings, values, |setting, value| {
                setting.values.push((name.clone(), value.clone()));
            })?;
        }
        let mut powers: Vec<_> = self.power_caps.iter().map(|&cap| (cap, None)).collect();
        powers.extend(self.ramps.iter().map(|&ramp| (None, Some(ramp))));
        settings = cross(settings, &powers, |setting, &power| {
            (setting.power_cap, setting.ramp) = power;
        })?;
        cross(settings, &self.clock_locks, |setting, &clock| {
            setting.clock_lock = clock;
        })
    }
}

/// The Cartesian product of `settings` and `values`. With no values, the settings stay as they are.
fn cross<T: PartialEq>(
    settings: Vec<Setting>,
    values: &[T],
    set: impl Fn(&mut Setting, &T),
) -> Result<Vec<Setting>, Error> {
    if values.is_empty() {
        return Ok(settings);
    }
    if settings.len() * values.len() > MAX_SETTINGS {
        return Err(Error::InvalidSweep(format!(
            "the values combine to more than the limit of {MAX_SETTINGS} settings"
        )));
    }
    if (1..values.len()).any(|index| values[..index].contains(&values[index])) {
        return Err(Error::InvalidSweep("a value is given twice".to_owned()));
    }
    let mut product = Vec::new();
    for setting in &settings {
        for value in values {
            set(product.push_mut(setting.clone()), value);
        }
    }
    Ok(product)
}

fn has_duplicates(values: &[String]) -> bool {
    values.iter().collect::<BTreeSet<_>>().len() < values.len()
}

impl Setting {
    /// Replaces each `{NAME}` in `command` by its value. It makes one pass, so that a value is
    /// never taken for a placeholder.
    pub(super) fn substitute(&self, command: &[String]) -> Vec<String> {
        let replace_ending = |piece: &str| {
            let (before, name) = piece.strip_suffix('}')?.rsplit_once('{')?;
            let (_, value) = self.values.iter().find(|(axis, _)| axis == name)?;
            Some(format!("{before}{value}"))
        };
        let replace = |piece: &str| replace_ending(piece).unwrap_or_else(|| piece.to_owned());
        let replace_all = |word: &String| word.split_inclusive('}').map(replace).collect();
        command.iter().map(replace_all).collect()
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let parameter = |(name, value): &(String, String)| format!("{name}={value}");
        let ramp = |Ramp([from, to])| format!("ramp={from}..{to}W");
        let mut parts: Vec<_> = self.values.iter().map(parameter).collect();
        parts.extend(self.power_cap.map(|watts| format!("cap={watts}W")));
        parts.extend(self.ramp.map(ramp));
        parts.extend(self.clock_lock.map(|clock| format!("clock={clock}MHz")));
        match parts.is_empty() {
            true => f.write_str("default"),
            false => f.write_str(&parts.join(" ")),
        }
    }
}
