//! Guesses what a parameter or a layer is from the names that models usually give them.

use heck::ToSnakeCase;
use rustc_hash::FxHashSet;

use crate::graph::{Parameter, is_statistic};

/// The name without its last part: `a.b` for `a.b.weight`.
pub(in crate::worker) fn module(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

/// The name's dot-separated prefixes, from the shortest to the whole name.
pub(super) fn prefixes(name: &str) -> impl Iterator<Item = &str> {
    let ends = name.match_indices('.').map(|(dot, _)| dot);
    ends.chain([name.len()]).map(|end| &name[..end])
}

/// The name's words in lower case, without trailing digits.
pub(super) fn words(name: &str) -> Vec<String> {
    let word = |word: &str| word.trim_end_matches(char::is_numeric).to_owned();
    name.to_snake_case().split('_').map(word).collect()
}

pub(super) fn words_of_module(name: &str) -> Vec<String> {
    words(
        module(name)
            .rsplit('.')
            .find(|part| part.parse::<u64>().is_err())
            .unwrap_or(""),
    )
}

/// The modules that look like layer norms or RMS norms: they have only vectors, one of them a
/// scale, and their names do not say otherwise.
pub(super) fn norms(parameters: &[Parameter]) -> FxHashSet<&str> {
    let is_scale = |param: &&Parameter| {
        ["weight", "gamma"]
            .iter()
            .any(|end| param.name.ends_with(end))
            || says_norm(&words_of_module(&param.name))
    };
    let mut norms: FxHashSet<_> = parameters
        .iter()
        .filter(is_scale)
        .map(|param| module(&param.name))
        .collect();
    for param in parameters {
        if param.dims.len() != 1
            || is_statistic(&param.name)
            || names_other_layer(&words_of_module(&param.name))
        {
            norms.remove(module(&param.name));
        }
    }
    norms
}

fn names_other_layer(words: &[String]) -> bool {
    let others = ["batch", "group", "instance", "prelu"];
    words
        .iter()
        .any(|word| others.iter().any(|other| word.starts_with(other)))
}

/// Whether it belongs to an adapter such as LoRA.
pub(super) fn is_adapter(name: &str) -> bool {
    words(name)
        .iter()
        .any(|word| word == "lora" || word.starts_with("adapter"))
}

/// Whether the words name a layer norm or an RMS norm. candle's other norms all have a backward
/// pass.
pub(super) fn says_norm(words: &[String]) -> bool {
    words
        .iter()
        .any(|word| word.ends_with("norm") || word == "ln")
        && !names_other_layer(words)
}

/// Whether it is a weight or a bias, and not in attention.
pub(super) fn is_of_plain_layer(name: &str) -> bool {
    let is_attention =
        |word: &String| ["attn", "attention", "q", "wq", "query", "qkv"].contains(&&**word);
    (name.ends_with("weight") || name.ends_with("bias")) && !words(name).iter().any(is_attention)
}

/// The output size of its layer: an embedding table's second dimension, and any other weight's
/// first.
pub(super) fn width(parameter: &Parameter) -> Option<usize> {
    let is_table = parameter.name.to_lowercase().contains("emb");
    parameter.dims.get(usize::from(is_table)).copied()
}
