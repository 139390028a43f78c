//! Loads and saves a model as three files: `config.json`, `vocab.txt` and `model.safetensors`. They
//! come from a folder or from the Hugging Face Hub.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use candle_nn::VarMap;

use crate::config::Config;
use crate::error::Cause;
use crate::vocabulary::Vocabulary;
use crate::{Error, Result};

const CONFIG: &str = "config.json";
const VOCABULARY: &str = "vocab.txt";
const WEIGHTS: &str = "model.safetensors";

/// What training starts from.
pub struct Checkpoint {
    /// The model's dimensions.
    pub config: Config,
    /// Its word pieces.
    pub vocabulary: Vocabulary,
    /// Its weights, unless it is to be trained from scratch.
    pub weights: Option<PathBuf>,
}

impl Checkpoint {
    /// Resolves `--model`. A model without weights learns its vocabulary from `text`.
    pub fn open(model: &str, text: &str) -> Result<Self> {
        match model {
            "tiny" => Self::untrained(Config::tiny(), text),
            "base" => Self::untrained(Config::base(), text),
            folder if looks_local(folder) => Self::trained(|file| Ok(Path::new(folder).join(file))),
            hub_id => Self::trained(|file| download(hub_id, file)),
        }
    }

    /// A model of these dimensions, with a vocabulary learnt from `text`.
    pub fn untrained(config: Config, text: &str) -> Result<Self> {
        Ok(Self {
            vocabulary: Vocabulary::learn(text, config.vocab_size)?,
            config,
            weights: None,
        })
    }

    fn trained(locate: impl Fn(&'static str) -> Result<PathBuf>) -> Result<Self> {
        let config = Config::read(&locate(CONFIG)?)?;
        let path = locate(VOCABULARY)?;
        let vocabulary = Vocabulary::read(&path)?;
        if vocabulary.pieces().len() > config.vocab_size {
            return Err(Error::file(
                &path,
                "it has more lines than the config's vocab_size",
            ));
        }
        Ok(Self {
            config,
            vocabulary,
            weights: Some(locate(WEIGHTS)?),
        })
    }

    /// Writes the model with these weights to `folder`. The files are written elsewhere first, so a
    /// full disk or a power cut during the write leaves the previous model intact.
    pub fn save(&self, weights: &VarMap, folder: &Path) -> Result<()> {
        let write = || -> std::result::Result<(), Cause> {
            fs::create_dir_all(folder)?;
            let staging = tempfile::tempdir_in(folder)?;
            let staged = |file| staging.path().join(file);
            fs::write(staged(CONFIG), serde_json::to_string_pretty(&self.config)?)?;
            fs::write(
                staged(VOCABULARY),
                self.vocabulary.pieces().join("\n") + "\n",
            )?;
            weights.save(staged(WEIGHTS))?;
            for file in [CONFIG, VOCABULARY, WEIGHTS] {
                File::options()
                    .append(true)
                    .open(staged(file))?
                    .sync_all()?;
            }
            for file in [CONFIG, VOCABULARY, WEIGHTS] {
                fs::rename(staged(file), folder.join(file))?;
            }
            Ok(())
        };
        write().map_err(|error| Error::file(folder, error))
    }
}

/// Whether `model` is meant as a path. A mistyped path should not be sent to the Hub as a name.
fn looks_local(model: &str) -> bool {
    let path = Path::new(model);
    path.exists() || path.is_absolute() || model.starts_with('.') || path.components().count() > 2
}

#[cfg(feature = "hub")]
fn download(model: &str, file: &'static str) -> Result<PathBuf> {
    let fetch = || -> std::result::Result<PathBuf, Cause> {
        let (owner, name) = hf_hub::split_id(model);
        let repository = hf_hub::HFClientSync::new()?.model(owner, name);
        Ok(repository.download_file().filename(file).send()?)
    };
    fetch().map_err(|cause| Error::Hub {
        model: model.to_owned(),
        file,
        cause,
    })
}

#[cfg(not(feature = "hub"))]
fn download(model: &str, _file: &'static str) -> Result<PathBuf> {
    Err(Error::HubNotBuilt(model.to_owned()))
}
