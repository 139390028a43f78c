//! Paragraphs and tables, which a terminal, Markdown and the HTML report each show in their own way.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::text::{cell, paragraph};

/// A report. It prints as text.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Page(Vec<Section>);

/// Blocks that belong together. A terminal shows no title, but a blank line.
#[derive(Clone, Debug, Serialize)]
struct Section {
    title: &'static str,
    blocks: Vec<Block>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
enum Block {
    /// What stands between backticks is code.
    Paragraph(String),
    Table(Table),
}

/// Rows of text under a header.
#[derive(Clone, Debug, Serialize)]
pub struct Table {
    columns: Vec<Column>,
    rows: Vec<Row>,
}

/// A table's column, with its width in a terminal.
#[derive(Clone, Debug, Serialize)]
pub struct Column {
    title: String,
    width: usize,
    is_name: bool,
}

/// A table's row. It may have fewer cells than there are columns.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Row {
    /// How far its first cell is indented.
    pub depth: usize,
    /// From the left.
    pub cells: Vec<String>,
    /// Words after the last cell.
    pub note: String,
}

impl Page {
    /// Begins a section. One that gets no block is not shown.
    pub fn section(&mut self, title: &'static str) -> &mut Self {
        self.0.pop_if(|last| last.blocks.is_empty());
        let blocks = Vec::new();
        self.0.push(Section { title, blocks });
        self
    }

    /// Adds a paragraph.
    pub fn say(&mut self, text: impl Into<String>) -> &mut Self {
        self.add(Block::Paragraph(text.into()))
    }

    /// Adds a table.
    pub fn table(&mut self, table: Table) -> &mut Self {
        self.add(Block::Table(table))
    }

    fn add(&mut self, block: Block) -> &mut Self {
        if self.0.is_empty() {
            self.section("");
        }
        if let Some(section) = self.0.last_mut() {
            section.blocks.push(block);
        }
        self
    }

    fn sections(&self) -> impl Iterator<Item = &Section> {
        self.0.iter().filter(|section| !section.blocks.is_empty())
    }

    /// In GitHub's Markdown, where users' text stays text.
    pub fn markdown(&self) -> String {
        let mut blocks = Vec::new();
        for Section { title, blocks: own } in self.sections() {
            blocks.extend((!title.is_empty()).then(|| format!("### {title}")));
            blocks.extend(own.iter().map(|block| match block {
                Block::Paragraph(text) => cell::markdown(text),
                Block::Table(table) => table.markdown(),
            }));
        }
        blocks.join("\n\n") + "\n"
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, section) in self.sections().enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            section.blocks.iter().try_for_each(|block| match block {
                Block::Paragraph(text) => paragraph(f, text),
                Block::Table(table) => table.fmt(f),
            })?;
        }
        Ok(())
    }
}

impl Column {
    /// For users' text, which is set to the left and cut to fit.
    pub fn names(title: impl Into<String>, width: usize) -> Self {
        Self {
            title: title.into(),
            width,
            is_name: true,
        }
    }

    /// For figures, which are set to the right.
    pub fn figures(title: impl Into<String>, width: usize) -> Self {
        Self {
            is_name: false,
            ..Self::names(title, width)
        }
    }
}

impl Table {
    /// With a first column of names, and then these of figures.
    pub fn new<'a>(first: Column, figures: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        let figures = figures.into_iter();
        let figures = figures.map(|(title, width)| Column::figures(title, width));
        Self::of(std::iter::once(first).chain(figures))
    }

    /// With any columns.
    pub fn of(columns: impl IntoIterator<Item = Column>) -> Self {
        Self {
            columns: columns.into_iter().collect(),
            rows: Vec::new(),
        }
    }

    /// Adds a row.
    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) -> &mut Row {
        let (index, cells) = (self.rows.len(), cells.into_iter().collect());
        self.rows.push(Row {
            cells,
            ..Row::default()
        });
        &mut self.rows[index]
    }

    fn header(&self) -> Row {
        Row {
            cells: self
                .columns
                .iter()
                .map(|column| column.title.clone())
                .collect(),
            ..Row::default()
        }
    }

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
        top.into_iter().chain(rows).collect::<Vec<_>>().join("\n")
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        std::iter::once(&self.header())
            .chain(&self.rows)
            .try_for_each(|row| {
                let mut indent = 2 * row.depth;
                let cells = self.columns.iter().zip(&row.cells).map(|(column, text)| {
                    let (indent, width) = (std::mem::take(&mut indent), column.width);
                    match column.is_name {
                        true => {
                            " ".repeat(indent) + &cell::name(text, width.saturating_sub(indent))
                        }
                        false => format!("{:>width$}", cell::printable(text)),
                    }
                });
                let line = cells.collect::<Vec<_>>().join(" ") + "  " + &cell::printable(&row.note);
                writeln!(f, "{}", line.trim_end())
            })
    }
}
