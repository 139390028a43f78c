//! Parses the attribute's arguments, such as `name = "..."`.

use syn::parse::{Parse, ParseStream, Parser};
use syn::{LitStr, Path, meta::ParseNestedMeta};

/// The attribute's arguments.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) name: Option<LitStr>,
    pub(crate) kind: Option<LitStr>,
    pub(crate) span: Option<()>,
    pub(crate) crate_path: Option<Path>,
}

const EXPECTED: &str = r#"expected `name = "..."`, `kind = "..."`, `span` or `crate = path`"#;

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        if input.peek(syn::Lit) {
            return Err(input.error(EXPECTED));
        }
        let mut options = Self::default();
        let parser = syn::meta::parser(|meta| {
            if meta.path.is_ident("name") {
                set_once(&mut options.name, text(&meta)?, &meta)
            } else if meta.path.is_ident("kind") {
                set_once(&mut options.kind, text(&meta)?, &meta)
            } else if meta.path.is_ident("span") {
                set_once(&mut options.span, (), &meta)
            } else if meta.path.is_ident("crate") {
                set_once(&mut options.crate_path, meta.value()?.parse()?, &meta)
            } else {
                Err(meta.error(EXPECTED))
            }
        });
        parser.parse2(input.parse()?)?;
        Ok(options)
    }
}

fn text(meta: &ParseNestedMeta<'_>) -> syn::Result<LitStr> {
    let text: LitStr = meta.value()?.parse()?;
    if text.value().trim().is_empty() {
        return Err(syn::Error::new_spanned(text, "this must not be empty"));
    }
    Ok(text)
}

fn set_once<T>(slot: &mut Option<T>, value: T, meta: &ParseNestedMeta<'_>) -> syn::Result<()> {
    match slot.replace(value) {
        Some(_) => Err(meta.error("this argument is given twice")),
        None => Ok(()),
    }
}
