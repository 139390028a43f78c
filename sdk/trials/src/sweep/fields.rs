//! The field names of a sweep's JSON and CSV. A varied parameter becomes a field too, so its name
//! must not clash with these.

/// The fields that describe a setting, in order.
pub(super) const SETTING_FIELDS: [&str; 17] = [
    "power_cap",
    "clock_lock_gpu",
    "ramp_enabled",
    "ramp_start_w",
    "ramp_end_w",
    "trials",
    "failed_trials",
    "energy_basis",
    "compared_per",
    "unit_time_s",
    "unit_energy_j",
    "ranked_by",
    "is_best",
    "on_front",
    "within_noise_of_best",
    "cap_bound",
    "notes",
];

/// How the fields of metrics end. They begin with a phase's name, which is not known in advance.
const METRIC_SUFFIXES: [&str; 9] = [
    "duration_s",
    "energy_j",
    "_avg_w",
    "_peak_w",
    "_per_s",
    "kg_co2e",
    "_low",
    "_high",
    "time_s",
];

/// Whether `name` could be that of a field.
pub(super) fn is_reserved(name: &str) -> bool {
    SETTING_FIELDS.contains(&name) || METRIC_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}
