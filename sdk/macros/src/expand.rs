//! Rewrites the annotated functions, so that each call opens a layer through
//! `candle_meter::__private`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use heck::ToSnakeCase;
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::{
    Attribute, Block, Error, Ident, ImplItem, Item, ItemImpl, ReturnType, Signature, Type,
    parse_quote,
};

use crate::options::Options;

/// Instruments a function, or each `forward*` method of an `impl` block.
pub(crate) fn item(mut item: Item, options: &Options) -> syn::Result<TokenStream> {
    match &mut item {
        Item::Impl(block) => forward_methods(block, options)?,
        Item::Fn(function) => {
            let has_self = function.sig.receiver().is_some();
            let name = function.sig.ident.unraw().to_string();
            instrument(&function.sig, &mut function.block, has_self, &name, options)?;
        }
        _ => {
            let message = "`#[instrument_layer]` goes on an `impl` block or on a `fn` with a body";
            return Err(Error::new(Span::call_site(), message));
        }
    }
    Ok(item.into_token_stream())
}

fn forward_methods(block: &mut ItemImpl, options: &Options) -> syn::Result<()> {
    let (mut found, mut name) = (false, "forward".to_owned());
    if let Type::Path(ty) = &*block.self_ty
        && let Some(last) = ty.path.segments.last()
    {
        name = last.ident.unraw().to_string().to_snake_case();
    }
    for item in &mut block.items {
        if let ImplItem::Fn(method) = item
            && is_forward(&method.sig)
        {
            found = true;
            if !method.attrs.iter().any(is_this_attribute) {
                instrument(&method.sig, &mut method.block, true, &name, options)?;
            }
        }
    }
    if found {
        return Ok(());
    }
    let message = "this `impl` block has no `forward*` method: \
                   put `#[instrument_layer]` on the method to time";
    Err(Error::new_spanned(&block.self_ty, message))
}

fn is_forward(signature: &Signature) -> bool {
    signature.ident.to_string().starts_with("forward")
}

fn is_this_attribute(attribute: &Attribute) -> bool {
    let last = attribute.path().segments.last();
    last.is_some_and(|segment| segment.ident == "instrument_layer")
}

/// The return type, if it seems to hold tensors, borrows nothing, and is valid on a closure.
fn tensor_output(signature: &Signature) -> Option<&Type> {
    let ReturnType::Type(_, output) = &signature.output else {
        return None;
    };
    let text = output.to_token_stream().to_string();
    let is_plain = !text.contains(['&', '\'']) && !text.contains("impl ");
    (is_plain && text.contains("Tensor")).then_some(output)
}

/// Puts a guard at the top of the body, so that unwinding closes the layer too. A body that returns
/// tensors runs in a closure, so that the meter sees them whichever way it returns.
fn instrument(
    signature: &Signature,
    body: &mut Block,
    has_self_type: bool,
    span_name: &str,
    options: &Options,
) -> syn::Result<()> {
    if let Some(keyword) = signature.asyncness {
        let message = "an `async fn` cannot be a layer, because it may pause or change threads: \
                       wrap the work between its awaits in `candle_meter::layer`";
        return Err(Error::new_spanned(keyword, message));
    }
    if let Some(keyword) = signature.constness {
        let message = "a `const fn` cannot be a layer, because it cannot read a clock";
        return Err(Error::new_spanned(keyword, message));
    }

    let private = match &options.crate_path {
        Some(path) => quote!(#path::__private),
        None => quote!(::candle_meter::__private),
    };
    let mut site = if has_self_type && is_forward(signature) {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let method = hasher.hash_one(signature.ident.to_string()) as u16;
        quote!(#private::Site::module::<Self>().method(#method))
    } else {
        let name = signature.ident.unraw().to_string();
        quote!(#private::Site::function(#name))
    };
    // A receiver taken by value has moved, so its address does not identify it.
    if let Some(receiver) = signature.receiver()
        && !matches!(&*receiver.ty, Type::Path(ty) if ty.path.is_ident("Self"))
    {
        let this = receiver.self_token;
        site.extend(quote!(.instance::<Self>(&#this)));
    }
    site.extend(options.name.iter().map(|name| quote!(.name(#name))));
    site.extend(options.kind.iter().map(|kind| quote!(.kind(#kind))));

    let guard = Ident::new("_layer", Span::mixed_site());
    if let Some(output) = tensor_output(signature) {
        let result = Ident::new("result", Span::mixed_site());
        *body = parse_quote!({
            let #result = #private::run_once(|| -> #output #body);
            {
                use #private::{WithTensors as _, WithoutTensors as _};
                (&#private::Returned(&#result)).observe(#guard.is_some());
            }
            #result
        });
    }
    body.stmts
        .insert(0, parse_quote!(let #guard = #private::enter(|| #site);));
    if options.span.is_some() {
        let guard = Ident::new("_span", Span::mixed_site());
        let name = options
            .name
            .as_ref()
            .map_or(span_name.to_owned(), |name| name.value());
        body.stmts
            .insert(0, parse_quote!(let #guard = #private::layer_span!(#name);));
    }
    Ok(())
}
