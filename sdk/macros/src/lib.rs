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
    // An item that does not parse goes back as it came, for the compiler's own, better error.
    let Ok(parsed) = syn::parse(item.clone()) else {
        return item;
    };
    match syn::parse(arguments).and_then(|options| expand::item(parsed, &options)) {
        Ok(expanded) => expanded.into(),
        // The item stays, so that the one error is not followed by one for each of its uses.
        Err(error) => TokenStream::from_iter([error.into_compile_error().into(), item]),
    }
}
