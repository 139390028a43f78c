//! What people call the parts of a model.

use heck::ToSnakeCase;
use rustc_hash::FxHashSet;

use crate::capture::Parameter;

/// The name without its last part: `a.b` for `a.b.weight`.
pub(super) fn module(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

/// From the shortest to the whole name.
pub(super) fn prefixes(name: &str) -> impl Iterator<Item = &str> {
    let ends = name.match_indices('.').map(|(dot, _)| dot);
    ends.chain([name.len()]).map(|end| &name[..end])
}

/// Its words in lower case, without the numbers at their ends.
pub(super) fn words(name: &str) -> Vec<String> {
    let word = |word: &str| word.trim_end_matches(char::is_numeric).to_owned();
    name.to_snake_case().split('_').map(word).collect()
}

fn words_of_module(name: &str) -> Vec<String> {
    words(
        module(name)
            .rsplit('.')
            .find(|part| part.parse::<u64>().is_err())
            .unwrap_or(""),
    )
}

/// A batch norm keeps these among its variables, and updates them itself.
pub(super) fn is_statistic(name: &str) -> bool {
    name.ends_with("running_mean") || name.ends_with("running_var")
}

/// The modules that have only vectors, one of them a scale, and do not say that they are something else.
pub(super) fn norms<'a>(parameters: &[&'a Parameter]) -> FxHashSet<&'a str> {
    let is_scale = |it: &&&Parameter| {
        ["weight", "gamma"].iter().any(|end| it.name.ends_with(end))
            || says_norm(&words_of_module(&it.name))
    };
    let mut norms: FxHashSet<_> = parameters
        .iter()
        .filter(is_scale)
        .map(|it| module(&it.name))
        .collect();
    for it in parameters {
        if it.dims.len() != 1 || is_statistic(&it.name) || says_other(&words_of_module(&it.name)) {
            norms.remove(module(&it.name));
        }
    }
    norms
}

fn says_other(words: &[String]) -> bool {
    let others = ["batch", "group", "instance", "prelu"];
    words
        .iter()
        .any(|word| others.iter().any(|it| word.starts_with(it)))
}

/// Nobody adds one of these in order to freeze it.
pub(super) fn is_adapter(name: &str) -> bool {
    words(name)
        .iter()
        .any(|word| word == "lora" || word.starts_with("adapter"))
}

/// A layer norm or an RMS norm. candle's other norms all have a backward pass.
pub(super) fn says_norm(words: &[String]) -> bool {
    words
        .iter()
        .any(|word| word.ends_with("norm") || word == "ln")
        && !says_other(words)
}

pub(super) fn feeds_a_softmax(name: &str) -> bool {
    let words = words_of_module(name);
    words
        .iter()
        .any(|word| ["q", "wq", "query", "router", "gate"].contains(&&**word))
}

/// The size of what its layer puts out: a table's second dimension, and any other weight's first.
pub(super) fn width(parameter: &Parameter) -> Option<usize> {
    let is_table = parameter.name.to_lowercase().contains("emb");
    parameter.dims.get(usize::from(is_table)).copied()
}
