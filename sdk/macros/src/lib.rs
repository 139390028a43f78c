//! The `#[instrument_layer]` attribute.
//!
//! This crate is internal to `candle-meter`, which re-exports the attribute and documents it.

mod expand;
mod options;

use proc_macro::TokenStream;

#[allow(
    missing_docs,
    reason = "documented where it is re-exported, so that its examples compile"
)]
#[proc_macro_attribute]
pub fn instrument_layer(arguments: TokenStream, item: TokenStream) -> TokenStream {
    // An item that does not parse is returned unchanged, so that the compiler gives its own error.
    let Ok(parsed) = syn::parse(item.clone()) else {
        return item;
    };
    match syn::parse(arguments).and_then(|options| expand::item(parsed, &options)) {
        Ok(expanded) => expanded.into(),
        // The item is kept, or each of its uses would give another error.
        Err(error) => [error.into_compile_error().into(), item]
            .into_iter()
            .collect(),
    }
}
