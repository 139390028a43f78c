use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use libloading::Library;
use tempfile::TempDir;

use crate::gpu::{Gpu, Machine, lock};

/// A private copy of the library, so that tests in one process each have their own machine.
pub struct Simulator {
    machine: &'static Machine,
    path: PathBuf,
    _folder: TempDir,
}

impl Simulator {
    /// A machine with these cards, in NVML's order.
    pub fn new(gpus: impl IntoIterator<Item = Gpu>) -> Result<Self> {
        Self::without(&[], gpus)
    }

    /// The same with an old driver, which lacks the functions named in `missing`. That takes a
    /// system which loads a library with no valid signature.
    pub fn without(missing: &[&str], gpus: impl IntoIterator<Item = Gpu>) -> Result<Self> {
        let name = format!("{DLL_PREFIX}simulated_nvml{DLL_SUFFIX}");
        let built = std::env::current_exe()?.with_file_name(&name);
        let mut bytes = fs::read(&built).with_context(|| built.display().to_string())?;
        for function in missing {
            // The table of exported names comes first in the file.
            let symbol = format!("{function}\0");
            let found = bytes
                .windows(symbol.len())
                .position(|text| text == symbol.as_bytes());
            bytes[found.context("no such function")?] = b'_';
        }
        let folder = tempfile::tempdir()?;
        let path = folder.path().join(name);
        fs::write(&path, bytes)?;

        // SAFETY: the library runs nothing when it is loaded. It is never unloaded, and it was
        // compiled together with this crate, so the two agree on the machine's layout.
        let machine = unsafe {
            let library = ManuallyDrop::new(Library::new(&path)?);
            library.get::<extern "C" fn() -> &'static Machine>(b"simulated_machine")?()
        };
        *lock(machine) = gpus.into_iter().collect::<Vec<_>>();
        Ok(Self {
            machine,
            path,
            _folder: folder,
        })
    }

    /// The file to load.
    pub fn library(&self) -> &Path {
        &self.path
    }

    /// Reads or changes the card at NVML's `index`.
    pub fn with<T>(&self, index: usize, action: impl FnOnce(&mut Gpu) -> T) -> T {
        action(&mut lock(self.machine)[index])
    }

    /// Has the first card draw `watts` from now on.
    pub fn draw(&self, watts: f64) {
        self.with(0, |gpu| gpu.draw_from(crate::now(), watts));
    }

    /// How often the call of this name was made on the card at NVML's `index`.
    pub fn calls(&self, index: usize, name: &str) -> u64 {
        self.with(index, |gpu| gpu.calls.get(name).copied().unwrap_or(0))
    }
}
