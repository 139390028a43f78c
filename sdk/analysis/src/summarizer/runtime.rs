//! Gathers a run's settings and the kernel's work, and apportions that to the operators.

use candle_meter_record::{Run, Runtime};

use crate::{RuntimeSummary, Steps};

impl RuntimeSummary {
    pub(super) fn new(run: &Run, runtime: &Runtime) -> Self {
        let (totals, host) = (runtime.training, &run.host);
        let usage = totals.usage.filter(|_| totals.steps > 0);
        Self {
            threads: host.threads,
            allowed_cpus: host.cpu_limit(),
            busy_cpus: runtime.busy_cpus,
            candle_features: run.build.candle_features.clone(),
            targets_avx2: run.build.targets_avx2,
            allocator: run.build.allocator.clone(),
            variables: host.variables.clone(),
            page_faults: usage.map(|usage| usage.page_faults as f64 / totals.steps as f64),
            system_ms: usage.map(|usage| usage.system_ns.as_millis() / totals.steps as f64),
        }
    }

    /// The kernel counts its time in ticks, which are longer than most operators. So each gets the share
    /// of the step's that it has of the page faults, up to its own time. Unless those `are_counted`, both are unknown.
    pub(super) fn apportion(&self, steps: &mut Steps, are_counted: bool) {
        let in_operators: f64 = steps
            .operators
            .iter()
            .filter_map(|row| row.page_faults)
            .sum();
        let known = self.page_faults.zip(self.system_ms).filter(|_| are_counted);
        let per_fault = known.map(|(faults, ms)| ms / faults.max(in_operators).max(1.0));
        let of_layers = steps
            .layers
            .iter_mut()
            .flat_map(|layer| &mut layer.operators);
        for row in of_layers.chain(&mut steps.operators) {
            row.page_faults = row.page_faults.filter(|_| known.is_some());
            row.system_ms = row
                .page_faults
                .zip(per_fault)
                .map(|(faults, ms)| (faults * ms).min(row.total_ms()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OperatorSummary;

    #[test]
    fn an_operator_has_no_more_system_time_than_time() {
        let runtime = RuntimeSummary {
            page_faults: Some(100.0),
            system_ms: Some(10.0),
            ..RuntimeSummary::default()
        };
        let row = |faults| OperatorSummary {
            backward_ms: 2.0,
            page_faults: Some(faults),
            ..OperatorSummary::default()
        };
        let mut steps = Steps {
            operators: vec![row(10.0), row(90.0)],
            ..Steps::default()
        };
        runtime.apportion(&mut steps, true);
        assert_eq!(
            [0, 1].map(|row| steps.operators[row].system_ms),
            [Some(1.0), Some(2.0)]
        );
    }
}
