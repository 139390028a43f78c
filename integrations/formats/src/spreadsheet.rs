/// A cell that a spreadsheet shows as text, and does not run as a formula.
pub(crate) fn text(text: &str) -> String {
    match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{text}"),
        false => text.to_owned(),
    }
}
