//! What a sweep varies.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::str::FromStr;
use std::time::Duration;

use candle_meter_record::{Secrets, is_secret};
use serde::{Deserialize, Serialize};

use super::formats::is_reserved;
use crate::Error;

const MAX_SETTINGS: usize = 1000;

/// All that decides what a trial measures. A sweep resumes only one with the same design.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Design {
    /// The program and its arguments, in which `{NAME}` takes each value. It is never empty.
    pub command: Vec<String>,
    /// What the command varies.
    pub axes: Vec<Axis>,
    /// Power limits in watts. `None` is the one that was set before.
    pub power_caps: Vec<Option<u32>>,
    /// Clocks in MHz. `None` is no lock.
    pub clock_locks: Vec<Option<u32>>,
    /// Power limits that move, as further values beside the caps.
    pub ramps: Vec<Ramp>,
    /// How long a ramp takes.
    pub ramp_time: Duration,
    /// How long to measure the idle machine before and after each trial.
    pub idle: Duration,
}

/// A name and its values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    name: String,
    values: Vec<String>,
}

/// A power limit that goes in a line from the first number of watts to the second, and stays there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ramp(pub(super) [u32; 2]);

/// One value of everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Setting {
    pub(super) values: Vec<(String, String)>,
    pub(super) power_cap: Option<u32>,
    pub(super) clock_lock: Option<u32>,
    pub(super) ramp: Option<Ramp>,
}

impl FromStr for Axis {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, values) = text
            .split_once('=')
            .ok_or("it must be like batch=16,32,64")?;
        let values: Vec<_> = values
            .split(',')
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .map(String::from)
            .collect();
        let name = name.trim().to_owned();
        if !name.starts_with(char::is_alphabetic)
            || !name
                .chars()
                .all(|c| c.is_alphanumeric() || "_-".contains(c))
        {
            Err("its name must be a letter, and then letters, digits, - and _")
        } else if is_reserved(&name) {
            Err(
                "the results have a field of that name. The hardware is varied by --power-cap and --clock-lock",
            )
        } else if values.is_empty() || values.iter().collect::<BTreeSet<_>>().len() < values.len() {
            Err("it must have values, each once")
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
        let ends = ends.and_then(|(from, to)| Some([watts(from)?, watts(to)?]));
        ends.map(Self)
            .ok_or("it must be two numbers of watts, as in 150..300")
    }
}

impl Design {
    /// The credentials in it, and those that its trials inherit.
    pub(super) fn secrets(&self) -> Secrets {
        let mut secrets = Secrets::of_this_process();
        secrets.learn_command(&self.command);
        for Axis { name, values } in &self.axes {
            for value in values {
                let setting = Setting {
                    values: vec![(name.clone(), value.clone())],
                    ..Setting::default()
                };
                secrets.learn_command(&setting.fill(&self.command));
                if is_secret(name, value) {
                    secrets.learn_command(&[format!("--{name}={value}")]);
                }
            }
        }
        secrets
    }

    /// Of what [`redacted`](Self::redacted) hides although it may be a setting.
    pub(super) fn hidden_digest(&self) -> u16 {
        let values = self.axes.iter().flat_map(|axis| &axis.values);
        let words: Vec<_> = self
            .command
            .iter()
            .chain(values)
            .map(String::as_str)
            .collect();
        self.secrets().digest_of_doubtful(&words.join(" "))
    }

    /// As it may be shown and stored. Values that would then look alike get their numbers.
    pub(super) fn redacted(&self) -> Self {
        let (secrets, mut design) = (self.secrets(), self.clone());
        for word in &mut design.command {
            *word = secrets.hide(word);
        }
        for Axis { values, .. } in &mut design.axes {
            let hidden: Vec<_> = values.iter().map(|value| secrets.hide(value)).collect();
            let is_distinct = hidden.iter().collect::<BTreeSet<_>>().len() == hidden.len();
            let numbered = |(number, value)| match is_distinct {
                true => value,
                false => format!("{value} #{number}"),
            };
            *values = (1..).zip(hidden).map(numbered).collect();
        }
        design
    }

    /// Every combination.
    pub(super) fn settings(&self) -> Result<Vec<Setting>, Error> {
        let mut names = BTreeSet::new();
        for Axis { name, .. } in &self.axes {
            if !names.insert(name) {
                return Err(Error::Design(format!("{name} is varied twice")));
            }
            if !self
                .command
                .iter()
                .any(|it| it.contains(&format!("{{{name}}}")))
            {
                return Err(Error::Design(format!(
                    "the command has no {{{name}}}, so varying it would change nothing"
                )));
            }
        }
        let powers = self.power_caps.iter().map(|&cap| (cap, None));
        let powers: Vec<_> = powers
            .chain(self.ramps.iter().map(|&ramp| (None, Some(ramp))))
            .collect();
        let mut settings = vec![Setting::default()];
        for Axis { name, values } in &self.axes {
            settings = cross(settings, values, |it, value| {
                it.values.push((name.clone(), value.clone()))
            })?;
        }
        settings = cross(settings, &powers, |it, &power| {
            (it.power_cap, it.ramp) = power
        })?;
        cross(settings, &self.clock_locks, |it, &clock| {
            it.clock_lock = clock
        })
    }
}

fn cross<T: PartialEq>(
    settings: Vec<Setting>,
    values: &[T],
    set: impl Fn(&mut Setting, &T),
) -> Result<Vec<Setting>, Error> {
    if values.is_empty() {
        return Ok(settings);
    }
    if settings.len() * values.len() > MAX_SETTINGS {
        return Err(Error::Design(format!(
            "that makes over {MAX_SETTINGS} settings, which is the limit"
        )));
    }
    if (1..values.len()).any(|index| values[..index].contains(&values[index])) {
        return Err(Error::Design("a value is given twice".to_owned()));
    }
    let with = |setting: &Setting, value| {
        let mut setting = setting.clone();
        set(&mut setting, value);
        setting
    };
    Ok(settings
        .iter()
        .flat_map(|setting| values.iter().map(move |value| with(setting, value)))
        .collect())
}

impl Setting {
    /// In one pass, so that a value is never taken for a name.
    pub(super) fn fill(&self, command: &[String]) -> Vec<String> {
        let fill_in = |piece: &str| {
            let filled = piece
                .strip_suffix('}')
                .and_then(|it| it.rsplit_once('{'))
                .and_then(|(before, name)| {
                    let (_, value) = self.values.iter().find(|(known, _)| known == name)?;
                    Some(format!("{before}{value}"))
                });
            filled.unwrap_or_else(|| piece.to_owned())
        };
        command
            .iter()
            .map(|it| it.split_inclusive('}').map(fill_in).collect())
            .collect()
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<_> = self
            .values
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        parts.extend(self.power_cap.map(|watts| format!("cap={watts}W")));
        parts.extend(
            self.ramp
                .map(|Ramp([from, to])| format!("ramp={from}..{to}W")),
        );
        parts.extend(self.clock_lock.map(|clock| format!("clock={clock}MHz")));
        match parts.is_empty() {
            true => f.write_str("default"),
            false => f.write_str(&parts.join(" ")),
        }
    }
}
