//! Renders a [`Page`] as GitHub's Markdown.

use crate::page::{Block, Column, Page, Row, Section, Table};
use crate::text::cell;

impl Page {
    /// The page in GitHub's Markdown. Users' text is escaped, so it never becomes markup.
    pub fn markdown(&self) -> String {
        let mut blocks = Vec::new();
        for Section { title, blocks: own } in self.sections() {
            blocks.extend((!title.is_empty()).then(|| format!("### {title}")));
            blocks.extend(own.iter().map(|block| match block {
                Block::Paragraph(text) => cell::markdown(text),
                Block::Table(table) => table.markdown(),
                Block::Code(code) => format!("```rust\n{code}\n```"),
            }));
        }
        blocks.join("\n\n") + "\n"
    }
}

impl Table {
    fn markdown(&self) -> String {
        let has_notes = self.rows.iter().any(|row| !row.note.is_empty());
        let line = |row: &Row, is_header: bool| {
            let cells = self.columns.iter().enumerate().map(|(index, column)| {
                match row.cells.get(index).map_or("", String::as_str) {
                    text if column.is_name && !is_header && !text.is_empty() => cell::code(text),
                    text => cell::markdown(text),
                }
            });
            let cells: Vec<_> = cells
                .chain(has_notes.then(|| cell::markdown(&row.note)))
                .collect();
            format!("| {}{} |", "&emsp;".repeat(row.depth), cells.join(" | "))
        };
        let rule = |column: &Column| if column.is_name { "---|" } else { "--:|" };
        let rules = (self.columns.iter().map(rule)).chain(has_notes.then_some("---|"));
        let top = [
            line(&self.header(), true),
            format!("|{}", rules.collect::<String>()),
        ];
        let rows = self.rows.iter().map(|row| line(row, false));
        let lines: Vec<_> = top.into_iter().chain(rows).collect();
        lines.join("\n")
    }
}
