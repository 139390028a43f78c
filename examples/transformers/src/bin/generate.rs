//! Generates text with a small Llama from the Hugging Face Hub, and prints its latency and throughput.

use std::time::Duration;

use anyhow::{Error, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_meter::{Benchmark, Meter, Turn};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use clap::Parser;
use tokenizers::Tokenizer;
use tracing_subscriber::prelude::*;

/// Benchmarks text generation.
#[derive(Parser)]
struct Options {
    /// A model with Llama's architecture, whose weights are in one file
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The text to continue
    #[arg(long, default_value = "A profiler is a tool that")]
    prompt: String,
    /// New tokens in a request
    #[arg(long, default_value_t = 32)]
    tokens: usize,
    /// Copies of the prompt in a request
    #[arg(long, default_value_t = 1)]
    batch: usize,
    /// Requests to measure
    #[arg(long, default_value_t = 5)]
    requests: usize,
    /// Send requests at random times, this many seconds apart on average [default: back to back]
    #[arg(long)]
    interval: Option<f64>,
}

fn main() -> Result<()> {
    tracing_subscriber::registry()
        .with(candle_meter::tracing_layer())
        .init();
    let (options, device) = (Options::parse(), Device::cuda_if_available(0)?);

    let (owner, name) = hf_hub::split_id(&options.model);
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let fetch = |file: &str| repository.download_file().filename(file).send();
    let config: LlamaConfig = serde_json::from_slice(&std::fs::read(fetch("config.json")?)?)?;
    let config = config.into_config(false);
    let tokenizer = Tokenizer::from_file(fetch("tokenizer.json")?).map_err(Error::msg)?;
    let weights = candle_core::safetensors::load(fetch("model.safetensors")?, &device)?;
    let model = Llama::load(
        VarBuilder::from_tensors(weights, DType::F32, &device),
        &config,
    )?;

    let prompt = tokenizer
        .encode(&*options.prompt, true)
        .map_err(Error::msg)?;
    let prompt = Tensor::new(prompt.get_ids(), &device)?.repeat((options.batch, 1))?;
    let empty = Cache::new(true, DType::F32, &config, &device)?;
    let (mut cache, mut input, mut position, mut generated) =
        (empty.clone(), prompt.clone(), 0, Vec::new());

    let meter = Meter::builder("generate")
        .device(&device)
        .tag("model", &options.model);
    let mut benchmark = Benchmark::new(meter)
        .warmup(1)
        .requests(options.requests)
        .batch(options.batch);
    if let Some(seconds) = options.interval {
        benchmark = benchmark.at_random(Duration::try_from_secs_f64(seconds)?);
    }
    benchmark.generate(options.tokens, |turn| {
        if turn == Turn::Reset {
            (cache, input, position, generated) = (empty.clone(), prompt.clone(), 0, Vec::new());
            return Ok(());
        }
        let logits = model.forward(&input, position, &mut cache)?;
        position += input.dim(1)?;
        input = logits.argmax_keepdim(D::Minus1)?;
        generated.push(input.to_vec2::<u32>()?[0][0]);
        Ok(())
    })?;
    let text = tokenizer.decode(&generated, true).map_err(Error::msg)?;
    println!("\n{}{text}", options.prompt);
    Ok(())
}
