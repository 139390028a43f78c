//! Tells apart the launches of Hydra, MPICH's `mpiexec`, which gives its jobs no id.

use std::ffi::OsString;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

/// Scripts may stand between Hydra's proxy and the program.
const MAX_ANCESTORS: usize = 16;

/// The address on which this launch's `mpiexec` listens. Every rank descends from a proxy that has
/// it on its command line.
pub(super) fn control_address() -> Option<String> {
    let (mut pid, mut system) = (sysinfo::get_current_pid().ok()?, System::new());
    let command_only = ProcessRefreshKind::nothing()
        .without_tasks()
        .with_cmd(UpdateKind::Always);
    for _ in 0..MAX_ANCESTORS {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, command_only);
        let process = system.process(pid)?;
        if let Some(address) = address_in(process.cmd()) {
            return Some(address);
        }
        pid = process.parent()?;
    }
    None
}

fn address_in(command: &[OsString]) -> Option<String> {
    let (program, arguments) = command.split_first()?;
    let is_proxy = program.to_str()?.ends_with("pmi_proxy");
    let mut rest = arguments
        .iter()
        .skip_while(|word| *word != "--control-port");
    Some(rest.nth(1).filter(|_| is_proxy)?.to_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_proxy_has_the_address() {
        for (command, address) in [
            (
                "/bin/hydra_pmi_proxy --control-port a:35543 --proxy-id 1",
                Some("a:35543"),
            ),
            ("/bin/hydra_pmi_proxy --control-port", None),
            ("train --control-port 9001", None),
        ] {
            let command: Vec<_> = command.split(' ').map(OsString::from).collect();
            assert_eq!(address_in(&command).as_deref(), address);
        }
    }
}
