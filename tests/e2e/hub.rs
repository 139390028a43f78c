//! Checks on real weights, which are downloaded.

use anyhow::Result;
use bert_trainer::checkpoint::Checkpoint;
use bert_trainer::vocabulary::SpecialIds;
use candle_core::{DType, Device, Tensor};
use candle_meter_tests::models::bert;
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};

const MODEL: &str = "google/bert_uncased_L-2_H-128_A-2";

/// One test, so that two downloads do not compete for the cache's lock.
#[test]
fn real_weights_give_the_reference_hidden_states() -> Result<()> {
    let checkpoint = Checkpoint::open(MODEL, "")?;
    let words = checkpoint
        .vocabulary
        .encode("The capital of France is Paris. Unaffable!")?;
    assert_eq!(
        words,
        [
            1996, 3007, 1997, 2605, 2003, 3000, 1012, 14477, 20961, 3468, 999
        ]
    );
    let SpecialIds { start, end, .. } = checkpoint.vocabulary.special;
    let sentence = Tensor::new([&[start], &*words, &[end]].concat(), &Device::Cpu)?.unsqueeze(0)?;

    let weights = std::fs::read(checkpoint.weights.unwrap())?;
    let config: Config = serde_json::from_value(serde_json::to_value(&checkpoint.config)?)?;
    let reference = BertModel::load(
        VarBuilder::from_buffered_safetensors(weights, DType::F32, &Device::Cpu)?,
        &config,
    )?;
    let mut trainer = bert(&format!("--cpu --model {MODEL} --batch 4 --seq 64"))?;

    for tokens in [sentence, trainer.batches.draw()?.tokens] {
        let ours = trainer.model.hidden_states(&tokens, false)?;
        let theirs = reference.forward(&tokens, &tokens.zeros_like()?, None)?;
        let difference = (ours - &theirs)?.abs()?.max_all()?.to_scalar::<f32>()?;
        println!("hidden states differ by at most {difference:e}");
        assert!(difference < 1e-4 && theirs.abs()?.max_all()?.to_scalar::<f32>()? > 1.0);
    }
    Ok(())
}
