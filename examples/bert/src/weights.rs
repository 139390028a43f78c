//! Fills a model's variables, from a seed or from a file.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::safetensors::BufferedSafetensors;
use candle_core::{Tensor, Var};
use candle_nn::VarMap;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use crate::{Error, Result};

/// The variables in the order of their names, which is the same in every run.
pub fn by_name(variables: &VarMap) -> BTreeMap<String, Var> {
    let variables = variables
        .data()
        .lock()
        .unwrap_or_else(|poison| poison.into_inner());
    variables.clone().into_iter().collect()
}

/// Draws every matrix from a normal distribution. This is done here because candle's generator
/// cannot be seeded on a CPU.
pub fn randomize(variables: &VarMap, deviation: f32, seed: u64) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(seed);
    for matrix in by_name(variables)
        .values()
        .filter(|variable| variable.rank() == 2)
    {
        let draws = (&mut rng)
            .sample_iter(StandardNormal)
            .map(|draw: f32| draw * deviation);
        let values: Vec<_> = draws.take(matrix.elem_count()).collect();
        matrix.set(
            &Tensor::from_vec(values, matrix.shape(), matrix.device())?.to_dtype(matrix.dtype())?,
        )?;
    }
    Ok(())
}

/// Loads a safetensors file. Returns whether it had the prediction head, which many leave out.
pub fn load(variables: &VarMap, path: &Path) -> Result<bool> {
    let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    let file = BufferedSafetensors::new(bytes).map_err(|error| Error::file(path, error))?;
    let mut has_head = true;
    for (name, variable) in by_name(variables) {
        let Some(stored) = possible_names(&name)
            .into_iter()
            .find(|stored| file.get(stored).is_ok())
        else {
            if name.starts_with("cls.") {
                has_head = false;
                continue;
            }
            return Err(Error::file(path, format!("it has no tensor {name}")));
        };
        let tensor = file.load(&stored, variable.device())?;
        if tensor.shape() != variable.shape() {
            let (found, expected) = (tensor.shape(), variable.shape());
            let mismatch = format!("{stored} is {found:?}, but the config makes it {expected:?}");
            return Err(Error::file(path, mismatch));
        }
        variable.set(&tensor.to_dtype(variable.dtype())?)?;
    }
    Ok(has_head)
}

/// The names that a file may use for a variable. A model saved without a head has no `bert.`
/// prefix, and old checkpoints call a norm's parameters `gamma` and `beta`.
fn possible_names(name: &str) -> [String; 3] {
    let old = name
        .replace("Norm.weight", "Norm.gamma")
        .replace("Norm.bias", "Norm.beta");
    [
        name.to_owned(),
        name.trim_start_matches("bert.").to_owned(),
        old,
    ]
}
